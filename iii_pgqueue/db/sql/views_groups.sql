-- The groups that have live jobs, and what holds each back.

-- One pass over the live jobs, as for queue_stats. It calls no routine that reads a table, since that
-- would need the reader's own rights.
create or replace view iii.group_stats as
select g.queue, g.group_key, jobs, running, due, statement_timestamp() - oldest as oldest_due_age,
       case when held then 'dead_letter'
            when snooze.until is not null then 'snooze'
            when rate.until is not null then 'group_rate_limit'
            when type = 'standard' and running >= group_concurrency then 'group_concurrency'
       end as limited_by,
       coalesce(snooze.until, rate.until) as limited_until
from (select queue, group_key, count(*) as jobs, count(worker) as running,
             count(*) filter (where worker is null and coalesce(due_at, run_at) <= statement_timestamp()) as due,
             min(coalesce(due_at, run_at))
                 filter (where worker is null and coalesce(due_at, run_at) <= statement_timestamp()) as oldest
      from iii._jobs where group_key is not null group by queue, group_key) g
join iii.queues on name = g.queue,
lateral (select on_dead_letter = 'hold' and (
    select true from iii.dead_letters d
    where d.queue = g.queue and d.group_key = g.group_key and holds_group limit 1) as held) hold,
lateral (select (
    select until from iii._group_snoozes s
    where s.queue = g.queue and s.group_key = g.group_key and until > statement_timestamp()
    order by until desc limit 1) as until offset 0) snooze,
lateral (select case when group_rate_limit is not null then (
    select min(at) + iii._rate_span(group_rate_limit) from iii._group_starts s
    where s.queue = g.queue and s.group_key = g.group_key
      and at > statement_timestamp() - iii._rate_span(group_rate_limit)
    having sum(started) >= split_part(group_rate_limit, '/', 1)::bigint) end as until offset 0) rate;

comment on view iii.group_stats is 'Each group that has jobs which have not ended. It counts them all on each read.';
comment on column iii.group_stats.queue is 'Its queue.';
comment on column iii.group_stats.group_key is 'Its name; empty for the jobs that have no group of their own.';
comment on column iii.group_stats.jobs is 'Its jobs that have not ended.';
comment on column iii.group_stats.running is 'Those that are running.';
comment on column iii.group_stats.due is 'Those that are due and wait to start.';
comment on column iii.group_stats.oldest_due_age is 'How long the oldest of those has been due.';
comment on column iii.group_stats.limited_by is
    'What keeps it from starting a job now: group_concurrency, group_rate_limit, snooze or dead_letter. Otherwise null.';
comment on column iii.group_stats.limited_until is 'When the snooze ends, or the rate limit allows another start.';
