-- One job's story, for `jobs show` and its page. It only reads.

-- The lowest id that a job made at this moment can have.
create or replace function iii._first_id(moment timestamptz) returns uuid
language sql stable as $$
    select rpad(lpad(to_hex(iii._micros(moment) / 1000), 12, '0'), 32, '0')::uuid
$$;

-- How many children a job has of each status, and 100 of them: those that need attention first.
-- Only history has an index on parents, so the others are looked for among the ids `low` to `high`.
create or replace function iii._job_children(job uuid, low uuid, high uuid) returns json
language plpgsql stable set plan_cache_mode = force_custom_plan set enable_seqscan = on as $$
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

-- A job's last 100 steps, in order. `child` is the job that a `call` enqueued.
create or replace function iii._job_steps(job uuid, width integer) returns json[]
language sql stable as $$
    select array(select to_json(s) from (
        select name, occurrence, kind, status, left(value::text, coalesce(width, 2147483647)) as value,
               error, final, started_at, deadline, finished_at, children as total,
               children_completed as completed, children_dead as dead, children_cancelled as cancelled,
               (select child_id from iii._children c
                where kind = 'call' and c.job_id = job and step = name limit 1) as child
        from (select * from iii.steps where job_id = job order by started_at desc limit 100) latest
    ) s order by started_at)
$$;

-- All that is known of one job. Each list has its latest 100 entries. With a `width`, longer
-- values are cut, and a step's to a twentieth of it.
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
    low := iii._first_id(least(
        j.started_at, (select min(started_at) from iii._failures where job_id = job),
        (select j.enqueued_at from iii._steps where job_id = job limit 1)) - skew);
    high := iii._first_id(coalesce(j.finished_at, statement_timestamp()) + skew);
    return json_build_object(
        'job', iii._job_json(j, width),
        'obstacles', iii._obstacles(job),
        'holds_group', exists (select from iii.dead_letters where id = job and holds_group),
        'attempts', array(select to_json(a) from (
            select attempt, outcome, worker, started_at, finished_at, error from iii.attempts
            where job_id = job order by attempt desc limit 100) a order by attempt),
        'reruns', array(select to_json(r) from (
            select attempt, cause, detail, worker, started_at, finished_at from iii._reruns
            where job_id = job order by started_at desc limit 100) r order by started_at),
        'rerun_count', (select count(*) from iii._reruns where job_id = job),
        'steps', iii._job_steps(job, width / 20),
        'step_count', (select count(*) from iii._steps where job_id = job),
        'awaited', iii._awaited(job, j.queue),
        'signals', array(select to_json(s) from (
            select name, sent_at from iii._signals
            where job_id = job and not taken order by sent_at desc limit 100) s order by sent_at),
        'final', exists (select from iii.dead_letters where id = job and final),
        'audit', array(select to_json(a) from (
            select at, actor, role, action from iii._audit
            where job_id = job order by at desc limit 100) a order by at),
        'parent', (select to_json(p) from (
            select id, queue, function_id, status from iii.job_status where id = j.parent_id limit 1) p),
        'children', iii._job_children(job, low, high));
end $$;
