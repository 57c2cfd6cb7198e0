-- One job's story, for `jobs show` and its page. It only reads.

-- The lowest id that a job made at this moment can have.
create or replace function iii._first_id(moment timestamptz) returns uuid
language sql stable as $$
    select rpad(lpad(to_hex(iii._micros(moment) / 1000), 12, '0'), 32, '0')::uuid
$$;

-- How many children a job has of each status, and 100 of them: those that need attention first.
-- Only history has an index on parents, so the others are looked for among the ids `low` to `high`.
create or replace function iii._job_children(job uuid, low uuid, high uuid) returns json
language plpgsql stable as $$
begin
    return (
        with children as materialized (
            select id, queue, function_id, status from iii._all_jobs
            where source = 'finished' and parent_id = job
            union all
            select id, queue, function_id, status from iii._all_jobs
            where source <> 'finished' and parent_id = job and id between low and high)
        select json_build_object(
            'counts', (select coalesce(json_object_agg(status, jobs), '{}')
                       from (select status, count(*) as jobs from children group by 1) counted),
            'jobs', array(select to_json(c) from children c
                          order by array_position('{dead,retrying,running}', status::text), id
                          limit 100)));
end $$;

-- All that is known of one job. Each list has its latest 100 entries. With a `width`, longer
-- values are cut.
create or replace function iii._job_details(job uuid, width integer default null) returns text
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
        'job', iii._job_json(j, width),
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
        'children', iii._job_children(job, low, high));
end $$;
