-- Groups of jobs, with producers that take no lock.
--
-- A job of a group is `parked` when it is added, and no claim sees it. Whoever adds a job to a group,
-- moves one in time or removes one inserts a pending group check in the same transaction. A worker
-- runs the checks under the queue's lock, and gives each group one place in the queue's line. On a
-- FIFO queue that is its lowest job, the head (fifo.sql). On a standard queue it is a turn (turns.sql).
-- Each statement needs a snapshot newer than the lock, which is why workers insist on READ COMMITTED.

-- Whether it is a standard queue with groups.
create or replace function iii._takes_turns(config iii.queues) returns boolean
language sql immutable as $$
    select config.type = 'standard' and (config.message_group_field is not null
        or config.group_concurrency is not null or config.group_rate_limit is not null)
$$;

-- A job's group on a standard queue, which refuses no payload. Jobs without the field share ''.
create or replace function iii._turn_group(payload jsonb, field text) returns text
language sql immutable as $$
    select case when octet_length(iii._group_of(payload, field)) > 512
                then left(payload ->> field, 100)
                     || encode(sha256(replace(payload ->> field, '\', '\\')::bytea), 'hex')
                else coalesce(iii._group_of(payload, field), '') end
$$;

-- Has a worker look at these groups, each in the queue at the same position, once we commit.
-- `floors` is given if jobs have left their places: it says where the search for the next may begin.
create or replace function iii._check_groups_later(
    queues text[], groups text[], floors jsonb[] default null
) returns void
language plpgsql as $$
begin
    insert into iii._group_checks (queue, group_key, job_ended, group_floor)
    select distinct q, g, floors is not null, low
    from (select unnest(queues), unnest(groups), unnest(floors)) u (q, g, low)
    where (select type = 'fifo' or iii._takes_turns(config) from iii.queues config where name = q);
    perform iii._notify_if_idle(q) from (select distinct unnest(queues)) u (q);
end $$;

-- Call this after giving a live job a new `run_at` or taking it from its worker. It never waits.
create or replace function iii._rescheduled(j iii._jobs) returns void
language plpgsql as $$
begin
    if j.takes_turns then
        -- Unlike a FIFO head, it gives up its place. The queue may have lost its groups meanwhile.
        update iii._jobs
        set takes_turns = iii._takes_turns(config),
            stage = case when iii._takes_turns(config) then 'parked' else 'ready' end::iii._stage
        from iii.queues config
        where id = j.id and name = j.queue and not (stage = 'parked' and iii._takes_turns(config));
        -- A job that keeps an old `run_at` is behind where its group's turns have got to.
        perform iii._check_groups_later(array[j.queue], array[j.group_key],
                                        case when j.run_at < statement_timestamp() then '{0}'::jsonb[] end);
    else
        perform iii._notify_if_idle(j.queue);
    end if;
end $$;

-- Jobs have come back to these groups from the dead letters.
create or replace function iii._jobs_returned(q text, groups text[]) returns void
language plpgsql as $$
declare
    config constant iii.queues := (select c from iii.queues c where name = q);
begin
    if config.type = 'fifo' then
        -- A head that is only waiting steps back, so that the lowest returned job goes first. One
        -- that has waited in a step is part of the way through its work, and stays.
        update iii._jobs set stage = 'returned', group_floor = null where ctid = any (array(
            select (select ctid from iii._jobs
                    where queue = q and group_key = g and stage > 'returned' and worker is null
                      and wait_step is null
                    for update skip locked)
            from unnest(groups) g));
    else
        update iii._jobs
        set takes_turns = iii._takes_turns(config),
            stage = case when iii._takes_turns(config) then 'parked' else 'ready' end::iii._stage
        where queue = q and group_key = any (groups) and stage = 'returned';
    end if;
    perform iii._check_groups_later(array_fill(q, array[cardinality(groups)]), groups);
end $$;

-- Up to `n` groups that have checks, found by name: those after `first`, and then those before it.
create or replace function iii._groups_with_checks(q text, first text, n integer) returns text[]
language plpgsql as $$
begin
    return array(
        with recursive walk (checked, g, wrapped) as (
            values (false, first collate "C", false)
            union all
            select next.* from walk, lateral (
                (select true, group_key, wrapped from iii._group_checks
                 where queue = q and group_key > g and (not wrapped or group_key < first)
                 order by group_key limit 1)
                union all
                (select true, group_key, true from iii._group_checks
                 where queue = q and group_key < first and not wrapped order by group_key limit 1)
                limit 1) next)
        select g from walk where checked limit n);
end $$;

-- Takes a bounded number of the checks made since `since`, and returns each group once. `ended` says
-- that it only lost jobs. `resume` is set if more checks remain.
create or replace function iii._take_group_checks(
    q text, since timestamptz,
    out groups text[], out ended boolean[], out floors jsonb[], out resume timestamptz
)
language plpgsql as $$
declare
    batch constant integer := 500;
    row_ids tid[];
begin
    select array_agg(ctid), case when count(*) = batch then max(at) end, array_agg(group_key)
    into row_ids, resume, groups
    from (select ctid, at, group_key from iii._group_checks
          where queue = q and at >= since order by at limit batch) oldest;
    if resume is not null then
        -- Jobs that were enqueued one by one have a check each. No other group may wait behind those.
        groups := groups || iii._groups_with_checks(q, groups[batch], batch / 2);
        -- One look at a group answers any number of its checks.
        row_ids := row_ids || array(
            select c.ctid from (select distinct unnest(groups)) u (g), lateral (
                select ctid from iii._group_checks where queue = q and group_key = g
                order by job_ended limit 32) c);
    end if;
    with answered as (
        delete from iii._group_checks where ctid = any (row_ids)
        returning at, group_key, job_ended, group_floor)
    select array_agg(group_key order by first), array_agg(only_ended order by first),
           array_agg(low order by first)
    into groups, ended, floors
    from (select group_key, bool_and(job_ended),
                 (array_agg(group_floor) filter (where group_floor is not null))[1], min(at)
          from answered group by group_key) checked (group_key, only_ended, low, first);
end $$;
