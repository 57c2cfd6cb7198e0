-- Finding jobs and state. Like reports.sql, it only reads.
--
-- Users' values travel as strings of JSON text, since SQL can hold numbers that Python won't parse.

-- A row of iii.job_status. With a `width`, its long values are cut to fit a listing.
create or replace function iii._job_json(j anyelement, width integer) returns json
language plpgsql stable as $$
declare
    n constant integer := coalesce(width, 2147483647);
begin
    return json_build_object(
        'id', j.id, 'queue', j.queue, 'function_id', j.function_id, 'status', j.status,
        'payload', left(j.payload::text, n), 'result', left(j.result::text, n),
        'metadata', left(j.metadata::text, n), 'group_key', j.group_key, 'dedupe_key', j.dedupe_key,
        'priority', j.priority, 'attempt', j.attempt, 'run_at', j.run_at,
        'enqueued_at', j.enqueued_at, 'started_at', j.started_at, 'finished_at', j.finished_at,
        'last_error', left(j.last_error, n), 'parent_id', j.parent_id,
        'progress', left(j.progress::text, n));
end $$;

-- Up to n matching jobs with an id below `before`, newest first, and the `before` to go on from.
-- History has no index for most filters, so one call reads only a stretch of it.
create or replace function iii._search(filter jsonb, before uuid, n integer, width integer)
returns text
language plpgsql stable set plan_cache_mode = force_custom_plan set jit = off
set enable_indexscan = on as $$
declare
    stretch constant integer := 50000;
    wanted constant text := filter ->> 'status';
    low uuid;
    ids uuid[];
    by_id boolean := true;  -- walk the primary keys, rather than read all and sort
begin
    if filter ? 'queue' then
        perform iii._require_queue(filter ->> 'queue');
    end if;
    if wanted in ('running', 'retrying', 'scheduled') or filter ? 'parent' then
        by_id := false;  -- these are seldom the newest
    elsif wanted is null or wanted in ('completed', 'cancelled') then
        if filter ? 'queue' and not exists (
            select from iii._finished where queue = filter ->> 'queue'
            order by finished_at offset stretch
        ) then
            by_id := false;  -- the queue's whole history is within one stretch
        else
            select id into low from iii._finished where before is null or id < before
            order by id desc offset stretch limit 1;
        end if;
    end if;

    perform set_config('enable_indexscan', by_id::text, true);
    ids := array(select id from iii._matching(filter)
                 where (before is null or id < before) and (low is null or id >= low)
                 order by id desc limit n + 1);
    perform set_config('enable_indexscan', 'on', true);
    return json_build_object(
        'jobs', array(select iii._job_json(j, width) from iii.job_status j
                      where id = any (ids[:n]) order by id desc),
        'next', case when cardinality(ids) > n then ids[n] else low end);
end $$;

-- The lowest id that a job made at this moment can have.
create or replace function iii._first_id(moment timestamptz) returns uuid
language sql stable as $$
    select rpad(lpad(to_hex(iii._micros(moment) / 1000), 12, '0'), 32, '0')::uuid
$$;

-- What may keep a live job from starting. operations/explain.py puts it in words.
create or replace function iii._obstacles(job uuid) returns json
language sql stable as $$
    select json_build_object(
        'due', run_at <= statement_timestamp(),
        'paused', paused,
        'snoozed_until', case when snoozed_until > statement_timestamp() then snoozed_until end,
        'served', exists (select from iii._live_workers where queue = any (queues)),
        'handled', exists (select from iii._live_workers
                           where queue = any (queues) and function_id = any (functions)),
        'held_by', (select id from iii.dead_letters
                    where queue = j.queue and group_key = j.group_key and holds_group
                      and j.stage <> 'ready' limit 1),
        'behind', (select id from iii._jobs
                   where queue = j.queue and group_key = j.group_key and stage > 'returned'
                     and id <> j.id order by stage desc, seq desc limit 1),
        'concurrency', case when concurrency <= (
            select sum(held) from iii._slots where queue = j.queue
               and worker in (select id from iii._live_workers)) then concurrency end,
        'rate_limit', case when rate_limit is null then null
            when (iii._rate_allowance(q, statement_timestamp())).allowed = 0 then rate_limit end,
        'suspect', crashes >= 2,
        'revoked', revoked,
        'worker', (select name from iii._workers where id = j.worker),
        'worker_alive', worker in (select id from iii._live_workers))
    from iii._jobs j join iii.queues q on name = queue where id = job
$$;

-- All that is known of one job. Each list has its latest 100 entries.
create or replace function iii._job_details(job uuid) returns text
language plpgsql stable set enable_seqscan = off set jit = off
set plan_cache_mode = force_generic_plan as $$
declare
    skew constant interval := '1 minute';
    j record;
    low uuid;
    high uuid;
begin
    select * into j from iii.job_status where id = job;
    if not found then
        return null;
    end if;
    -- Only history has an index on parents. Other children are found by their ids, which were made
    -- while this job ran, give or take a worker's clock.
    low := iii._first_id(
        least(j.started_at, (select min(started_at) from iii._failures where job_id = job)) - skew);
    high := iii._first_id(coalesce(j.finished_at, statement_timestamp()) + skew);
    return json_build_object(
        'job', iii._job_json(j, null),
        'obstacles', iii._obstacles(job),
        'holds_group', exists (select from iii.dead_letters where id = job and holds_group),
        'attempts', array(select to_json(a) from (
            select attempt, outcome, worker, started_at, finished_at, error from iii.attempts
            where job_id = job order by attempt desc limit 100) a order by attempt),
        'steps', array(select to_json(s) from (
            select name, value::text, finished_at from iii._steps
            where job_id = job order by finished_at desc limit 100) s order by finished_at),
        'audit', array(select to_json(a) from (
            select at, actor, role, action from iii._audit
            where job_id = job order by at desc limit 100) a order by at),
        'parent', (select to_json(p) from (
            select id, queue, function_id, status from iii.job_status where id = j.parent_id limit 1) p),
        'children', array(select to_json(c) from (
            select id, queue, function_id, status from iii._all_jobs
            where source = 'finished' and parent_id = job
            union all
            select id, queue, function_id, status from iii._all_jobs
            where source <> 'finished' and parent_id = job and id between low and high
            order by id desc limit 100) c order by id));
end $$;

-- The 100 commonest kinds of dead letter, among the newest 20,000 that match.
create or replace function iii._dead_groups(filter jsonb) returns text
language plpgsql stable set plan_cache_mode = force_custom_plan set jit = off as $$
begin
    if filter ? 'queue' then
        perform iii._require_queue(filter ->> 'queue');
    end if;
    return (
        with errors as (
            select queue, function_id, last_error, count(*) as jobs, max(id::text collate "C") as id,
                   min(finished_at) as first_at, max(finished_at) as last_at
            from (select id, queue, function_id, last_error, finished_at from iii._matching(filter)
                  where source = 'dead' order by id desc limit 20000) newest
            group by 1, 2, 3)
        select coalesce(json_agg(g), '[]') from (
            select queue, function_id, iii._cause(last_error) as cause, sum(jobs) as jobs,
                   case when count(*) = 1 then left(split_part(min(last_error), e'\n', 1), 200)
                        else iii._cause(min(last_error)) end as error,
                   max(id) as example, min(first_at) as first_at, max(last_at) as last_at
            from errors group by 1, 2, 3 order by 4 desc, 1, 2, 3 limit 100) g);
end $$;

-- How many dead letters match, and when the last of them died.
create or replace function iii._dead_count(filter jsonb) returns text
language plpgsql stable set plan_cache_mode = force_custom_plan set jit = off as $$
begin
    if filter ? 'queue' then
        perform iii._require_queue(filter ->> 'queue');
    end if;
    return (select json_build_array(count(*), max(finished_at))
            from iii._matching(filter) where source = 'dead');
end $$;

-- The keys of a scope in order: just the key `exact`, or those after `after`.
create or replace function iii._state_page(s text, exact text, after text, n integer, width integer)
returns text
language plpgsql stable set plan_cache_mode = force_custom_plan set jit = off as $$
begin
    return (select coalesce(json_agg(r order by key), '[]') from (
        select scope, key, left(value::text, coalesce(width, 2147483647)) as value, updated_at, job_id
        from iii.state
        where scope = s and (exact is null or key = exact) and (after is null or key > after)
        order by key limit n) r);
end $$;
