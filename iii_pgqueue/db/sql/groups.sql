-- Strict order within a group, with producers that take no lock.
--
-- Only a group's head can be claimed. Whoever adds a job to a group, or removes one, inserts a
-- pending group check in the same transaction. Only _advance makes a head, under the queue's lock.
-- So a group with jobs always has a head, a check or a hold, and never two heads. Each statement
-- needs a snapshot newer than the lock, which is why workers insist on READ COMMITTED.

-- Has a worker look at these groups, each in the queue at the same position, once we commit.
create or replace function iii._check_groups_later(queues text[], groups text[]) returns void
language plpgsql as $$
begin
    insert into iii._group_checks (queue, group_key) select distinct * from unnest(queues, groups);
    perform iii._notify_if_idle(q) from (select distinct unnest(queues)) u (q);
end $$;

-- Call this after giving a live job a new `run_at` or taking it from its worker.
create or replace function iii._rescheduled(j iii._jobs) returns void
language plpgsql as $$
begin
    perform iii._notify_if_idle(j.queue);
end $$;

-- Gives a head to each of these groups, which have none. Returns how many got one.
--
-- The head is the lowest job in sight, never "the next after the one that ended", because lower
-- numbers can commit late. Yet looking from the very start would walk all the group's dead index
-- entries while vacuum is held back. `visible_seq` is a number up to which every job is in sight, and
-- from it each head learns a floor for the next search.
create or replace function iii._advance(
    config iii.queues, groups text[], floors bigint[], visible_seq bigint
) returns integer
language plpgsql as $$
declare
    q constant text := config.name;
    advanced integer;
begin
    with next as materialized (
        select g, coalesce(low, 0) as low, coalesce(
            (select ctid from iii._jobs where queue = q and group_key = g and stage = 'returned'
             order by seq limit 1),
            (select ctid from iii._jobs where queue = q and group_key = g and stage = 'parked'
               and seq >= coalesce(low, 0)
             order by seq limit 1)) as row_id
        from (select unnest(groups), unnest(floors)) u (g, low)
        where config.on_dead_letter <> 'hold' or (
            select 1 from iii.dead_letters where queue = q and group_key = g and holds_group
            limit 1) is null
    ), locked as materialized (
        select g, low, (select ctid from iii._jobs where ctid = row_id for update skip locked) as row_id
        from next where row_id is not null
    ), again as (
        -- An open transaction is cancelling that job. We can't wait for it, and it may roll back.
        insert into iii._group_checks (queue, group_key) select q, g from locked where row_id is null
    )
    update iii._jobs
    set stage = 'ready', run_at = greatest(run_at, clock_timestamp()),
        group_floor = case stage when 'parked' then greatest(low, least(seq, visible_seq)) else low end
    from locked where ctid = row_id;
    get diagnostics advanced = row_count;
    return advanced;
end $$;

-- Runs a bounded number of the checks made since `since`. `resume` is set if more remain.
create or replace function iii._run_group_checks(
    config iii.queues, since timestamptz, visible_seq bigint,
    out advanced integer, out resume timestamptz
)
language plpgsql as $$
declare
    q constant text := config.name;
    groups text[];
begin
    advanced := 0;
    perform from iii._group_checks where queue = q and at >= since limit 1;
    if not found then
        return;
    end if;
    with answered as (
        delete from iii._group_checks
        where ctid = any (array(
            select ctid from iii._group_checks where queue = q and at >= since order by at limit 2000))
        returning group_key, at)
    select array_agg(group_key), case when count(*) = 2000 then max(at) end
    into groups, resume from answered;
    if groups is not null then
        -- A scalar subquery, so that the planner can't turn the probes into a scan of every head.
        groups := array(
            select g from (select distinct unnest(groups)) u (g)
            where (select seq from iii._jobs where queue = q and group_key = g and stage > 'returned'
                   order by stage desc, seq desc limit 1) is null);
        if groups <> '{}' then
            advanced := iii._advance(config, groups, null, visible_seq);
        end if;
    end if;
end $$;

-- Jobs have come back to these groups from the dead letters. A head that is only waiting steps
-- back, so that the lowest returned job goes first.
create or replace function iii._jobs_returned(q text, groups text[]) returns void
language plpgsql as $$
begin
    update iii._jobs set stage = 'returned' where ctid = any (array(
        select (select ctid from iii._jobs
                where queue = q and group_key = g and stage > 'returned' and worker is null
                for update skip locked)
        from unnest(groups) g));
    insert into iii._group_checks (queue, group_key) select q, unnest(groups);
end $$;

-- iii.dead_letters is a public table: deleting a row by hand also lets its group go on.
create or replace function iii._release_hold() returns trigger
language plpgsql as $$
begin
    perform iii._check_groups_later(array[old.queue], array[old.group_key]);
    return null;
end $$;

create or replace trigger _release_hold after delete or update of holds_group on iii.dead_letters
for each row when (old.holds_group) execute function iii._release_hold();
