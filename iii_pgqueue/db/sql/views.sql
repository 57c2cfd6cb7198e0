-- The public views, and the private ones beneath them. A view reads with its owner's rights, so an
-- auditor needs no grant on a private table.

create or replace function iii._live_status(
    claimed boolean, failed boolean, early boolean, waits boolean
) returns text language sql immutable parallel safe as $$
    select case when claimed then 'running' when early and waits then 'suspended'
                when failed then 'retrying' when early then 'scheduled' else 'queued' end
$$;

-- A condition on `source` spares the tables that can't match.
create or replace view iii._all_jobs as
select 'live'::text as source, id, queue, function_id,
       iii._live_status(worker is not null, attempt > attempt_base, run_at > statement_timestamp(),
                        suspended_at is not null)
           collate "C" as status,
       payload, null::jsonb as result, metadata, group_key, dedupe_key, priority, attempt,
       case when run_at = iii._never() and suspended_at is not null then suspended_at
            else run_at end as run_at,
       enqueued_at, started_at, null::timestamptz as finished_at, last_error, parent_id, progress
from iii._jobs
union all
select 'finished', id, queue, function_id, status, payload, result, metadata, group_key, dedupe_key,
       priority, attempt, run_at, enqueued_at, started_at, finished_at, last_error, parent_id, progress
from iii._finished
union all
select 'dead', id, queue, function_id, 'dead'::text collate "C", payload, null, metadata, group_key,
       dedupe_key, priority, attempt, run_at, enqueued_at, started_at, failed_at, last_error,
       parent_id, progress
from iii.dead_letters;

create or replace view iii.job_status as
select id, queue, function_id, status, payload, result, metadata, group_key, dedupe_key, priority,
       attempt, run_at, enqueued_at, started_at, finished_at, last_error, parent_id, progress
from iii._all_jobs;

-- One pass over the live jobs. Counters would cost every job a write.
create or replace view iii._queue_stats as
select name as queue,
       coalesce(scheduled, 0) as scheduled, coalesce(queued, 0) as queued,
       coalesce(running, 0) as running, coalesce(retrying, 0) as retrying, coalesce(dead, 0) as dead,
       statement_timestamp() - oldest as oldest_queued_age, waiting,
       coalesce(suspended, 0) as suspended
from iii.queues
left join (
    select queue as name,
           sum(jobs) filter (where status = 'scheduled')::bigint as scheduled,
           sum(jobs) filter (where status = 'queued')::bigint as queued,
           sum(jobs) filter (where status = 'running')::bigint as running,
           sum(jobs) filter (where status = 'retrying')::bigint as retrying,
           sum(jobs) filter (where status = 'suspended')::bigint as suspended,
           min(oldest) filter (where status = 'queued') as oldest,
           jsonb_agg(jsonb_build_array(function_id, jobs)) filter (where status <> 'running') as waiting
    -- Grouped by booleans, which the planner knows to be few. By status, it would sort every job.
    from (select queue, function_id, worker is not null, attempt > attempt_base,
                 run_at > statement_timestamp(), suspended_at is not null, count(*), min(run_at)
          from iii._jobs group by 1, 2, 3, 4, 5, 6
         ) kinds (queue, function_id, claimed, failed, early, waits, jobs, oldest),
         iii._live_status(claimed, failed, early, waits) status
    group by queue) live using (name)
left join (select queue as name, count(*) as dead from iii.dead_letters group by 1) dead using (name);

create or replace view iii.queue_stats as
select queue, scheduled, queued, running, retrying, dead, oldest_queued_age, suspended
from iii._queue_stats;

create or replace view iii.attempts as
select job_id, attempt, outcome, worker, started_at, finished_at, error from iii._failures
union all
select id, attempt, 'completed', worker, started_at, finished_at, null
from iii._finished where status = 'completed';

create or replace view iii.workers as
select id, name, host, pid, queues, started_at, seen_at, functions
from iii._workers join iii._heartbeats on worker = id;

create or replace view iii.audit_log as
select at, actor, action, queue, job_id, detail, role from iii._audit;

-- A dead worker keeps its row until another notices, and the last one has nobody to notice.
create or replace view iii._live_workers as
select id, supervisor, queues, functions, schedules
from iii._workers join iii._heartbeats on worker = id
where seen_at > statement_timestamp() - interval '15 seconds' and protocol = iii._protocol();

-- The slots that each worker holds, which saves counting running jobs.
create or replace view iii._slots as
select name as queue, key::bigint as worker, (value ->> 0)::integer as held
from iii.queues,
     jsonb_each((select holders from iii._slot_holders where queue = name order by n desc limit 1));

-- The queues whose rows upkeep looks after: those that were deleted too.
create or replace view iii._queues_with_history as
select kept.*,
       -- History that is older than any period when we first meet it is not worth counting.
       coalesce((select until from iii._counted where queue = name),
                date_bin('24 hours', statement_timestamp(), '2000-01-01 00:00+00') - interval '168 hours')
           as counted_until
from (select name, keep_completed_days, rate_limit, group_rate_limit from iii.queues
      union all
      select name, keep_completed_days, null, null from iii._deleted_queues
      where name <> all (array(select name from iii.queues))) kept;
