-- The public views.

create or replace view iii.job_status as
select id, queue, function_id,
       case when worker is not null then 'running'
            when attempt > attempt_base then 'retrying'
            when run_at > statement_timestamp() then 'scheduled'
            else 'queued' end collate "C" as status,
       payload, null::jsonb as result, metadata, group_key, dedupe_key, priority, attempt, run_at,
       enqueued_at, started_at, null::timestamptz as finished_at, last_error, parent_id, progress
from iii._jobs
union all
select id, queue, function_id, status, payload, result, metadata, group_key, dedupe_key, priority,
       attempt, run_at, enqueued_at, started_at, finished_at, last_error, parent_id, progress
from iii._finished
union all
select id, queue, function_id, 'dead'::text collate "C", payload, null, metadata, group_key,
       dedupe_key, priority, attempt, run_at, enqueued_at, started_at, failed_at, last_error,
       parent_id, progress
from iii.dead_letters;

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
