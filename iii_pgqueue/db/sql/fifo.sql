-- Strict order within a group. Only a group's head can be claimed, and only _advance makes a head,
-- under the queue's lock. So a group with jobs always has a head, a check or a hold, and never two heads.

-- Gives a head to each of these groups, which have none. Returns how many got one.
--
-- The head is the lowest job in sight, never "the next after the one that ended", because lower
-- numbers can commit late. Yet looking from the very start would walk all the group's dead index
-- entries while vacuum is held back. So each head has a floor for the next search. It is a number
-- below which the group has no parked job, or [that number, {transaction: its own lowest number}] if
-- that is true only while those transactions stay open. `want` says what the worker knows of them.
create or replace function iii._advance(config iii.queues, groups text[], floors jsonb[], want jsonb)
returns integer
language plpgsql as $$
declare
    q constant text := config.name;
    visible_seq constant bigint := want -> 'visible_seq';
    unseen constant jsonb := nullif(want -> 'unseen', 'null');
    moment constant timestamptz := clock_timestamp();
    advanced integer;
begin
    with next as materialized (
        select g, old_floor, coalesce(
            (select ctid from iii._jobs where queue = q and group_key = g and stage = 'returned'
             order by seq limit 1),
            (select ctid from iii._jobs where queue = q and group_key = g and stage = 'parked'
               and seq >= case jsonb_typeof(old_floor) when 'number' then old_floor::bigint
                          when 'array' then iii._floor_now(old_floor) else 0 end
             order by seq limit 1)) as row_id
        from (select unnest(groups), unnest(floors)) u (g, old_floor)
        where config.on_dead_letter <> 'hold' or (
            select 1 from iii.dead_letters where queue = q and group_key = g and holds_group
            limit 1) is null
    ), locked as materialized (
        select g, old_floor,
               (select ctid from iii._jobs where ctid = row_id for update skip locked) as row_id
        from next where row_id is not null
    ), again as (
        -- An open transaction is cancelling that job. We can't wait for it, and it may roll back.
        insert into iii._group_checks (queue, group_key) select q, g from locked where row_id is null
    )
    update iii._jobs
    set stage = 'ready', run_at = greatest(run_at, moment),
        due_at = case when run_at < moment then coalesce(due_at, run_at) else due_at end,
        group_floor = case when stage = 'returned' then coalesce(old_floor, '0')
                           when unseen is null then to_jsonb(least(seq, visible_seq))
                           else jsonb_build_array(least(seq, visible_seq), unseen) end
    from locked where ctid = row_id;
    get diagnostics advanced = row_count;
    return advanced;
end $$;

-- A floor, lowered for each of its transactions that has ended. It is stable, so it has the snapshot
-- of the search that asks.
create or replace function iii._floor_now(group_floor jsonb) returns bigint
language plpgsql stable as $$
begin
    return least((group_floor -> 0)::bigint, (
        select min(value::bigint) from jsonb_each(group_floor -> 1)
        where pg_visible_in_snapshot(key::xid8, pg_current_snapshot())));
end $$;

-- Gives a head to each of these checked groups that has none. Returns how many got one.
create or replace function iii._advance_checked(
    config iii.queues, groups text[], floors jsonb[], want jsonb
) returns integer
language plpgsql as $$
declare
    q constant text := config.name;
    unproven text[];
    advanced integer;
begin
    -- A check with a floor was left by a head as it ended, so it proves that the group has none.
    -- A scalar subquery, so that the planner can't turn the probes into a scan of every head.
    select array_agg(g), array_agg(low), array_agg(g) filter (where low is null)
    into groups, floors, unproven
    from (select unnest(groups), unnest(floors)) u (g, low)
    where low is not null
       or (select seq from iii._jobs where queue = q and group_key = g and stage > 'returned'
           order by stage desc, seq desc limit 1) is null;
    if unproven is not null then
        -- Such a proof that we have not yet taken must not outlast the head that we now make.
        delete from iii._group_checks where queue = q and group_key = any (unproven) and job_ended;
    end if;
    if groups is null then
        return 0;
    end if;
    advanced := iii._advance(config, groups, floors, want);
    -- A head that snoozes its group stays in front, unless it is cancelled or a redrive displaces it.
    -- Both end in a check, so only here can a snoozed group get a new head.
    perform from iii._group_snoozes where queue = q and until > statement_timestamp() limit 1;
    if found then
        perform iii._put_off_held(config, array(
            select (select ctid from iii._jobs where queue = q and group_key = g and stage > 'returned'
                    order by stage desc, seq desc limit 1)
            from unnest(groups) g where iii._group_snoozed_until(q, g, statement_timestamp()) is not null
        ), clock_timestamp());
    end if;
    return advanced;
end $$;

-- Of these locked jobs, those that their groups allow to start. One with no floor is no head: its
-- producer's snapshot was from before the queue was FIFO.
create or replace function iii._heads_that_may_start(config iii.queues, row_ids tid[], moment timestamptz)
returns tid[]
language plpgsql as $$
declare
    heads tid[];
    others tid[];
begin
    select coalesce(array_agg(ctid) filter (where group_floor is not null), '{}'),
           array_agg(ctid) filter (where group_floor is null)
    into heads, others from iii._jobs where ctid = any (row_ids);
    if others is not null then
        perform iii._move_into_groups(config, others);
    end if;
    return iii._put_off_held(config, heads, moment);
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
