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
-- Most filters have no index, so one call reads at most `stretch` jobs from each table.
create or replace function iii._search(
    filter jsonb, before uuid, n integer, width integer, stretch integer default 50000
) returns text
language plpgsql stable set plan_cache_mode = force_custom_plan set jit = off
set enable_indexscan = on as $$
declare
    wanted constant text := filter ->> 'status';
    -- These must read each job's values, which costs far more than comparing a column.
    costly constant boolean := filter ?| '{text,function,payload,metadata}';
    live constant boolean := wanted is null or wanted not in ('completed', 'cancelled', 'dead');
    finished constant boolean := wanted is null or wanted in ('completed', 'cancelled');
    low uuid;
    ids uuid[];
    by_id boolean := true;  -- walk the primary keys, rather than read all and sort
begin
    if filter ? 'queue' then
        perform iii._require_queue(filter ->> 'queue');
    end if;
    if filter ? 'parent' or wanted = 'running'
       or not costly and wanted in ('retrying', 'scheduled', 'suspended') then
        by_id := false;  -- these are seldom the newest
    elsif finished and not costly and filter ? 'queue' and not exists (
        select from iii._finished where queue = filter ->> 'queue' order by finished_at offset 50000
    ) then
        by_id := false;  -- the queue's whole history is quick to read
    elsif not filter ? 'ids' then
        low := greatest(
            (select id from iii._finished where finished and (before is null or id < before)
             order by id desc offset stretch limit 1),
            (select id from iii._jobs where live and (before is null or id < before)
             order by id desc offset stretch limit 1),
            (select id from iii.dead_letters
             where coalesce(wanted, 'dead') = 'dead' and (before is null or id < before)
             order by id desc offset stretch limit 1));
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

-- One of a job's values, whole.
create or replace function iii._job_value(job uuid, name text) returns text
language plpgsql stable set enable_seqscan = off set jit = off as $$
begin
    return (select case name when 'payload' then payload when 'result' then result
                             when 'metadata' then metadata when 'progress' then progress end
            from iii.job_status where id = job limit 1);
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
