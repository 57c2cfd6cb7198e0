-- Strict order within a group, with producers that take no lock.
--
-- Whoever adds a job to a group, or removes one, inserts a knock in the same transaction. Only
-- _advance makes a head, under the queue's lock. So a group with jobs always has a head, a knock
-- or a hold, and never two heads. Each statement needs a snapshot newer than the lock, which is
-- why workers insist on READ COMMITTED.

-- Gives a head to each of these groups, which have none. Returns how many got one.
--
-- The head is the lowest job in sight, never "the next after the one that ended", because lower
-- numbers can commit late. Yet looking from the very start would walk all the group's dead index
-- entries while vacuum is held back. `settled` is a number up to which every job is in sight, and
-- from it each head learns a floor for the next search.
create or replace function iii._advance(
    config iii.queues, groups text[], floors bigint[], settled bigint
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
             order by seq limit 1)) as place
        from (select unnest(groups), unnest(floors)) u (g, low)
        where config.on_dead_letter <> 'hold' or (
            select 1 from iii.dead_letters where queue = q and group_key = g and holds_group
            limit 1) is null
    ), locked as materialized (
        select g, low, (select ctid from iii._jobs where ctid = place for update skip locked) as place
        from next where place is not null
    ), again as (
        -- An open transaction is cancelling that job. We can't wait for it, and it may roll back.
        insert into iii._knocks (queue, group_key) select q, g from locked where place is null
    )
    update iii._jobs
    set stage = 'ready', run_at = greatest(run_at, clock_timestamp()),
        group_floor = case stage when 'parked' then greatest(low, least(seq, settled)) else low end
    from locked where ctid = place;
    get diagnostics advanced = row_count;
    return advanced;
end $$;

-- Answers a bounded number of the knocks made since `since`. `resume` is set if more remain.
create or replace function iii._answer_knocks(
    config iii.queues, since timestamptz, settled bigint,
    out advanced integer, out resume timestamptz
)
language plpgsql as $$
declare
    q constant text := config.name;
    groups text[];
begin
    advanced := 0;
    perform from iii._knocks where queue = q and at >= since limit 1;
    if not found then
        return;
    end if;
    with answered as (
        delete from iii._knocks
        where ctid = any (array(
            select ctid from iii._knocks where queue = q and at >= since order by at limit 2000))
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
            advanced := iii._advance(config, groups, null, settled);
        end if;
    end if;
end $$;

-- iii.dead_letters is a public table: deleting a row by hand also lets its group go on.
create or replace function iii._release_hold() returns trigger
language plpgsql as $$
begin
    perform iii._knock(old.queue, old.group_key);
    return null;
end $$;

create or replace trigger _release_hold after delete or update of holds_group on iii.dead_letters
for each row when (old.holds_group) execute function iii._release_hold();
