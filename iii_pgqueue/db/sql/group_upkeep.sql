-- What a claim does for a queue's groups before it looks for jobs. All of it runs under the queue's
-- lock, in bounded batches. Where `resume` is set, more is left, from that time on.

-- Parks these locked jobs, whose producers did not know that their queue has groups.
create or replace function iii._move_into_groups(config iii.queues, row_ids tid[]) returns void
language plpgsql as $$
begin
    with parked as (
        update iii._jobs
        set stage = 'parked', takes_turns = config.type = 'standard',
            group_key = coalesce(group_key, iii._turn_group(payload, config.message_group_field))
        where ctid = any (row_ids) returning group_key)
    insert into iii._group_checks (queue, group_key) select distinct config.name, group_key from parked;
end $$;

-- Brings the line up to date: with jobs from before the queue had groups, with the checks, with times
-- that have come and, on a sweep, with limits that have changed. `lined` is how many groups joined it.
create or replace function iii._update_line(
    config iii.queues, mine text[], since timestamptz, out lined integer, out resume timestamptz
)
language plpgsql as $$
declare
    q constant text := config.name;
    batch constant integer := 500;
    moment constant timestamptz := clock_timestamp();
    rate constant text := coalesce(config.group_rate_limit, '');
    pending record;
    groups text[];
    checked record;
begin
    lined := 0;
    select array((select ctid from iii._jobs
                  where queue = q and stage = 'ready' and priority = 0 and run_at between since and moment
                    and not takes_turns and worker is null order by run_at limit 4 * batch)
                 union all
                 (select ctid from iii._jobs
                  where queue = q and stage > 'returned' and priority <> 0 and run_at between since and moment
                    and not takes_turns and worker is null order by run_at limit 4 * batch)) as ungrouped,
           (select at from iii._group_checks where queue = q and at >= since order by at limit 1) as check_at,
           array(select group_key from iii._groups where queue = q and wake_at between since and moment
                 order by wake_at limit batch) as woken
    into pending;

    if pending.ungrouped <> '{}' then
        perform iii._move_into_groups(config, array(
            select ctid from iii._jobs
            where ctid = any (pending.ungrouped) and worker is null for update skip locked));
    end if;
    if pending.ungrouped <> '{}' or pending.check_at is not null then
        checked := iii._take_group_checks(q, since);
        lined := iii._plan_turns(config, mine, checked.groups, checked.ended, checked.floors);
        resume := checked.resume;
    end if;
    groups := pending.woken;
    if since = 'epoch' then
        -- Rates begin with a digit. Groups at their concurrency are as few as the running jobs.
        groups := groups || array(
            (select group_key from iii._groups where queue = q and limited_by < rate limit batch)
            union all
            (select group_key from iii._groups where queue = q and limited_by > rate and limited_by < 'a'
             limit batch));
        lined := lined + iii._plan_turns(config, mine, array(
            select group_key from iii._groups where queue = q and limited_by = 'concurrency'));
    end if;
    if groups <> '{}' then
        lined := lined + iii._plan_turns(config, mine, groups);
    end if;
    if cardinality(groups) >= batch or cardinality(pending.ungrouped) >= 4 * batch then
        resume := since;
    end if;
end $$;

-- When the next delayed job of a group is due, or the next limit ends.
create or replace function iii._next_turn(q text, since timestamptz) returns timestamptz
language plpgsql as $$
begin
    return (select wake_at from iii._groups where queue = q and wake_at >= since order by wake_at limit 1);
end $$;

-- A sweep of a queue that takes no turns. It frees the jobs that groups or limits held back, if those
-- have since been removed or changed. Returns whether more may be left.
create or replace function iii._free_from_groups(config iii.queues) returns boolean
language plpgsql as $$
declare
    q constant text := config.name;
    batch constant integer := 2000;
    done integer;
    checked record;
begin
    if config.type = 'standard' then
        update iii._jobs set stage = 'ready', takes_turns = false where ctid = any (array(
            select ctid from iii._jobs where queue = q and takes_turns and stage = 'parked'
            limit batch for update skip locked));
        if found then
            return true;
        end if;
        checked := iii._take_group_checks(q, 'epoch');
        if checked.groups is not null then
            -- Their producer's snapshot was from when the queue was FIFO.
            update iii._jobs set stage = 'ready', takes_turns = false where ctid = any (array(
                select ctid from iii._jobs where queue = q and group_key = any (checked.groups)
                   and stage < 'ready' for update skip locked));
            return true;
        end if;
    end if;
    with stale as (
        delete from iii._groups where ctid = any (array(
            select ctid from iii._groups
            where queue = q and (config.type = 'standard' or wake_at <= clock_timestamp()
                                 or limited_by is distinct from config.group_rate_limit) limit batch))
        returning group_key, wake_at
    ), hurried as (
        update iii._jobs set run_at = clock_timestamp() where ctid = any (array(
            select (select ctid from iii._jobs
                    where queue = q and group_key = stale.group_key and stage >= 'ready'
                      and run_at = wake_at and worker is null limit 1 for update skip locked)
            from stale where config.type = 'fifo' and wake_at > clock_timestamp()))
    )
    select count(*) into done from stale;
    return done = batch;
end $$;
