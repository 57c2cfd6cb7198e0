-- The figures as they stand now. See figures.sql.

-- Cancelled jobs count for nothing. They are here so that a limit bounds what a reader walks.
create or replace view iii._ended_attempts as
select queue, function_id, finished_at, status = 'cancelled' as cancelled, true as completed,
       false as died, started_at - coalesce(due_at, run_at) as wait, finished_at - started_at as run
from iii._finished
union all
select queue, function_id, finished_at, outcome = 'cancelled', false, died, started_at - due_at,
       finished_at - started_at
from iii._failures;

-- What these attempts of one queue add to each period.
create or replace function iii._as_figures(q text, attempts iii._ended_attempts[])
returns setof iii._figures
language plpgsql stable strict rows 100 set jit = off as $$
declare
    recent constant timestamptz := (select since from iii._periods() where period = 'minute');
begin
    if cardinality(attempts) = 0 then
        return;
    end if;
    return query
    with finest as (
        select function_id,
               date_bin(case when finished_at < recent then interval '1 minute' else '1 second' end,
                        finished_at, '2000-01-01 00:00+00') as at,
               count(*) filter (where completed) as completed, count(*) filter (where not completed) as failed,
               count(*) filter (where died) as died,
               coalesce(sum(w), 0) as wait_sum, max(w) as wait_max, iii._histogram(array_agg(w)) as waits,
               coalesce(sum(r), 0) as run_sum, max(r) as run_max, iii._histogram(array_agg(r)) as runs
        from unnest(attempts),
             lateral (select case when wait < '0' then 0 else date_part('epoch', wait) end,
                             case when run < '0' then 0 else date_part('epoch', run) end) seconds (w, r)
        group by 1, 2
    ), steps as (
        select period collate "C", fn, date_bin(step, at, '2000-01-01 00:00+00'),
               sum(completed)::bigint, sum(failed)::bigint, sum(died)::bigint, sum(wait_sum), max(wait_max),
               sum(run_sum), max(run_max), iii._merged(array_agg(waits)), iii._merged(array_agg(runs))
        from finest, iii._periods(), lateral (values (function_id), ('')) whose (fn)
        where at >= since and case period when 'minute' then fn = '' when 'ever' then fn <> '' else true end
        group by 1, 2, 3)
    select name collate "C", steps.* from steps, (values (q), ('')) queues (name) where name = q or fn = '';
end $$;

-- How many of a queue's attempts a reader adds itself. A worker leaves only the last few seconds'.
create or replace function iii._most_uncounted() returns integer
language sql immutable as $$
    select 100000
$$;

-- A step may have several rows, which readers sum.
create or replace view iii._current_figures as
select f.* from iii._figures f join iii._periods() p on p.period = f.period and f.began >= p.since
union all
select f.* from iii._queues_with_history, iii._as_figures(name, array(
    select a from (select a from iii._ended_attempts a where queue = name and finished_at > counted_until
                   order by finished_at limit iii._most_uncounted()) oldest
    where not (a).cancelled)) f;

create or replace view iii.job_stats as
select period, since, queue, nullif(function_id, '') as function_id, completed, failed, died,
       make_interval(secs => wait_mean) as wait_mean, make_interval(secs => wait_p50) as wait_p50,
       make_interval(secs => wait_p95) as wait_p95, make_interval(secs => wait_max) as wait_max,
       make_interval(secs => run_mean) as run_mean, make_interval(secs => run_p50) as run_p50,
       make_interval(secs => run_p95) as run_p95, make_interval(secs => run_max) as run_max
from (select period, queue, function_id, array_agg(row(f.*)::iii._figures) as parts
      from iii._current_figures f
      where period in ('hour', 'day', 'week') and queue in (select name from iii.queues) group by 1, 2, 3) g
join iii._periods() using (period), iii._summary(parts);

do $$
begin
    perform iii._comment('job_stats', name, words) from (values
        ('', 'Exact counts and times of the attempts that ended lately, even of jobs that have expired.'),
        ('period', 'hour, day or week.'),
        ('since', 'When the period began. It moves on a minute, 30 minutes or 3 hours at a time.'),
        ('queue', 'The queue.'),
        ('function_id', 'The function, or null for all of the queue''s.'),
        ('completed', 'Jobs that completed. A cancelled or discarded one counts for nothing.'),
        ('failed', 'Attempts that failed, were rejected, timed out or crashed.'),
        ('died', 'Those failures that sent their job to the dead letters.'),
        ('wait_mean', 'From when an attempt was due to its start, on average.'),
        ('wait_p50', 'The median wait, rounded up to a millisecond and to two significant digits.'),
        ('wait_p95', 'The 95th percentile of the waits, rounded likewise.'),
        ('wait_max', 'The longest wait.'),
        ('run_mean', 'From the start of an attempt to its end, on average.'),
        ('run_p50', 'The median run, rounded up to a millisecond and to two significant digits.'),
        ('run_p95', 'The 95th percentile of the runs, rounded likewise.'),
        ('run_max', 'The longest run.')
    ) c (name, words);
end $$;
