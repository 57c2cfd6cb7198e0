-- What is failing, and why. It only reads.

-- The queues whose jobs have lately failed. Of a queue's last 20 jobs to complete or fail within
-- the hour, `failed` are still retrying or dead, and `error` is their commonest.
create or replace function iii._report_failures() returns text
language plpgsql stable set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
    since constant timestamptz := statement_timestamp() - interval '1 hour';
    sample constant integer := 20;
begin
    return (
        with endings as (
            select name as queue, e.* from iii.queues
            left join iii._counted counted on counted.queue = name and keep_completed_days = 0, lateral (
                select id, function_id, finished_at as at, last_error, 'retrying' as status
                from (select job_id, max(attempt) as attempt, max(finished_at) as finished_at
                      from (select job_id, attempt, finished_at from iii._failures
                            where queue = name and finished_at > since
                            order by finished_at desc limit 25 * sample) latest
                      group by job_id) f,
                     lateral (select id, function_id, last_error from iii._jobs
                              where id = job_id and f.attempt > attempt_base offset 0) j
                union all
                (select id, function_id, failed_at, last_error, 'dead' from iii.dead_letters
                 where queue = name and failed_at > since order by failed_at desc limit sample)
                union all
                -- Cancelled jobs count for nothing, and a million of them must not be walked.
                select id, function_id, finished_at, null, status collate "default"
                from (select id, function_id, finished_at, status from iii._finished
                      where queue = name and finished_at > greatest(since, counted.until)
                      order by finished_at desc limit sample) f
                where status = 'completed'
                union all
                -- Where no history is kept, each minute's completions are spread evenly over it.
                select null, null, last - (last - began) * n / completed, null, 'completed'
                from iii._figures, least(began + '1 minute', counted.until) last,
                     generate_series(0, least(completed, sample) - 1) n
                where counted.until is not null and queue = name and period = 'hour'
                  and function_id = '' and began > since) e
        ), latest as (
            select * from (select *, row_number() over (partition by queue order by at desc) as place
                           from endings) ranked
            where place <= sample
        ), causes as (
            select *, count(*) over (partition by queue) as failed,
                   count(*) over (partition by queue, iii._error_pattern(last_error)) as alike
            from latest where status <> 'completed')
        select coalesce(json_agg(r order by failed::float8 / ended desc, failed desc, queue), '[]')
        from (select distinct on (queue) queue, failed, ended, function_id, last_error as error,
                     id as example, status, at
              from causes join (select queue, count(*) as ended from latest group by 1) e using (queue)
              order by queue, alike desc, at desc) r);
end $$;

-- How many dead letters match, how many kinds they are of, and the n commonest kinds.
create or replace function iii._dead_groups(filter jsonb, n integer default 100) returns text
language plpgsql stable set plan_cache_mode = force_custom_plan set jit = off as $$
begin
    if filter ? 'queue' then
        perform iii._require_queue(filter ->> 'queue');
    end if;
    return (
        with kinds as (
            select queue, function_id, cause_id, count(*) as jobs,
                   max(id::text collate "C") as example,
                   min(failed_at) as first_at, max(failed_at) as last_at,
                   min(hashtext(last_error)) <> max(hashtext(last_error)) as varied
            from iii.dead_letters
            where id in (select id from iii._matching(filter) where source = 'dead')
            group by 1, 2, 3)
        select json_build_object(
            'jobs', coalesce(sum(jobs), 0), 'kinds', count(*),
            'groups', array(select to_json(g) from (
                select k.queue, k.function_id, k.cause_id, cause, jobs,
                       case when varied then cause else last_error end as error,
                       example, first_at, last_at
                from (select * from kinds order by jobs desc, 1, 2, 3 limit n) k
                join iii.dead_letters on id = example::uuid, iii._error_pattern(last_error) cause
                order by jobs desc, 1, 2, cause) g))
        from kinds);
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
