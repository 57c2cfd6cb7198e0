-- Exact counts and times of attempts, at no cost to the exchange.
--
-- Upkeep adds each queue's ended attempts to iii._figures in the order of their times, and retention
-- deletes none that it has not reached. Readers add the few that remain; see views_figures.sql.

-- Each period's figures are kept in steps. `since` is the start of its first, and the last is still
-- running. A period of one endless step holds the totals.
create or replace function iii._periods(out period text, out step interval, out since timestamptz)
returns setof record
language sql stable rows 5 as $$
    select period, step, date_bin(step, statement_timestamp(), '2000-01-01 00:00+00') - (steps - 1) * step
    from (values ('minute', interval '1 second', 60), ('hour', '1 minute', 60), ('day', '30 minutes', 48),
                 ('week', '3 hours', 56), ('ever', '365000 days', 1)) p (period, step, steps)
$$;

-- A time by which every attempt that ended has committed or never will, or null if we can't yet say.
--
-- A transaction has its lock on _finished or _failures before it reads the clock for a row. So we
-- read the clock, note who has those locks, and wait for them to go: if need be, until a later call.
create or replace function iii._settled_time() returns timestamptz
language plpgsql as $$
declare
    moment constant timestamptz := clock_timestamp();
    active constant text[] := array(
        select distinct case when pid is null then 'prepared' else virtualtransaction end from pg_locks
        where relation in ('iii._finished'::regclass, 'iii._failures'::regclass)
          and database = (select oid from pg_database where datname = current_database())
          and mode = 'RowExclusiveLock' and pid is distinct from pg_backend_pid());
    settled timestamptz;
begin
    -- A transaction that is prepared loses its name, so it may be any of those that we noted.
    if 'prepared' = any (active) or exists (select from iii._count_horizon where writers && active) then
        return null;
    end if;
    delete from iii._count_horizon returning at into settled;
    if active = '{}' then
        return moment;
    end if;
    insert into iii._count_horizon values (moment, active);
    return settled;
end $$;

-- Adds a batch of each queue's ended attempts to the figures. Says if more may be waiting.
create or replace function iii._count_attempts() returns boolean
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
declare
    batch constant integer := 20000;
    began constant timestamptz := clock_timestamp();
    behind constant text[] := array(
        select name from iii._queues_with_history
        where (select true from iii._ended_attempts where queue = name and finished_at > counted_until
               order by finished_at limit 1)
        order by counted_until);
    settled timestamptz;
    q text;
    low timestamptz;
    high timestamptz;
    more boolean := false;
begin
    if behind = '{}' or not pg_try_advisory_xact_lock(iii._key('upkeep', '')) then
        return false;
    end if;
    settled := iii._settled_time();
    foreach q in array behind loop
        if clock_timestamp() > began + interval '0.5 s' then
            return settled is not null;
        end if;
        low := (select counted_until from iii._queues_with_history where name = q);
        continue when (low < settled) is not true;
        high := least(settled, (select finished_at from iii._ended_attempts
                                where queue = q and finished_at > low
                                order by finished_at offset batch limit 1));
        more := more or high < settled;

        insert into iii._figures as f
        select * from iii._as_figures(q, array(
            select a from iii._ended_attempts a
            where queue = q and finished_at > low and finished_at <= high and not cancelled))
        on conflict on constraint _figures_pkey do update
        set completed = f.completed + excluded.completed, failed = f.failed + excluded.failed,
            died = f.died + excluded.died,
            wait_sum = f.wait_sum + excluded.wait_sum, wait_max = greatest(f.wait_max, excluded.wait_max),
            run_sum = f.run_sum + excluded.run_sum, run_max = greatest(f.run_max, excluded.run_max),
            waits = iii._merged(array[f.waits, excluded.waits]),
            runs = iii._merged(array[f.runs, excluded.runs]);
        insert into iii._counted values (q, high) on conflict (queue) do update set until = high;
        delete from iii._figures f using iii._periods() p
        where f.queue in (q, '') and f.period = p.period and f.began < p.since;
    end loop;
    return more;
end $$;

-- Sums rows of the figures into what reports show. It reads no table, so a view may call it for anyone.
create or replace function iii._summary(
    parts iii._figures[], out completed bigint, out failed bigint, out died bigint,
    out wait_mean float8, out wait_p50 float8, out wait_p95 float8, out wait_max float8,
    out run_mean float8, out run_p50 float8, out run_p95 float8, out run_max float8
)
language plpgsql immutable as $$
declare
    t record;
begin
    select coalesce(sum(p.completed), 0) as completed, coalesce(sum(p.failed), 0) as failed,
           coalesce(sum(p.died), 0) as died,
           sum(wait_sum) as wait_sum, max(p.wait_max) as wait_max, iii._merged(array_agg(waits)) as waits,
           sum(run_sum) as run_sum, max(p.run_max) as run_max, iii._merged(array_agg(runs)) as runs
    into t from unnest(parts) p;
    select t.completed, t.failed, t.died, w.*, t.wait_max, r.*, t.run_max
    into completed, failed, died, wait_mean, wait_p50, wait_p95, wait_max,
         run_mean, run_p50, run_p95, run_max
    from iii._statistics(t.waits, t.wait_sum, t.wait_max) w, iii._statistics(t.runs, t.run_sum, t.run_max) r;
end $$;

-- For the charts: a period's `total` and its `points`, of one queue or of all, and one queue's
-- `functions`. `behind` says that the latest attempts are left out until a worker has counted more.
create or replace function iii._report_history(wanted text, only_queue text) returns text
language plpgsql stable set plan_cache_mode = force_custom_plan set jit = off as $$
declare
    p constant record := (select x from iii._periods() x where period = wanted);
begin
    return (
        with parts as materialized (
            select function_id, began, row(f.*)::iii._figures as part from iii._current_figures f
            where period = wanted and queue = coalesce(only_queue, ''))
        select json_build_object(
            'start', p.since, 'step', extract(epoch from p.step)::integer,
            'steps', div(extract(epoch from statement_timestamp() - p.since), extract(epoch from p.step)) + 1,
            'total', iii._summary(array(select part from parts where function_id = '')),
            'points', array(
                select to_jsonb(iii._summary(array_agg(part))) || jsonb_build_object(
                    'step', div(extract(epoch from began - p.since), extract(epoch from p.step)))
                from parts where function_id = '' and began <= statement_timestamp()
                group by began order by began),
            'functions', array(
                select to_jsonb(iii._summary(array_agg(part))) || jsonb_build_object('function_id', function_id)
                from parts where function_id <> '' group by function_id
                order by sum((part).completed + (part).failed) desc, function_id),
            'behind', exists (
                select from iii._queues_with_history
                where name = coalesce(only_queue, name)
                  and (select true from iii._ended_attempts where queue = name and finished_at > counted_until
                       order by finished_at offset iii._most_uncounted() limit 1))));
end $$;

-- For the metrics: each function's `totals`, and each queue's last `minute`.
create or replace function iii._report_totals() returns text
language plpgsql stable set jit = off as $$
begin
    return (
        with parts as materialized (
            select * from iii._current_figures where period in ('ever', 'minute')
              and queue in (select name from iii.queues))
        select json_build_object(
            'totals', array(select to_json(t) from (
                select queue, function_id, sum(completed) as completed, sum(failed) as failed,
                       sum(died) as died, sum(wait_sum) as wait_sum, sum(run_sum) as run_sum,
                       iii._histogram_json(iii._merged(array_agg(waits))) as waits,
                       iii._histogram_json(iii._merged(array_agg(runs))) as runs
                from parts where period = 'ever' and function_id <> '' group by 1, 2 order by 1, 2) t),
            'minute', (select coalesce(json_object_agg(queue, summary), '{}') from (
                select queue, iii._summary(array_agg(row(f.*)::iii._figures)) as summary
                from parts f where period = 'minute' group by queue) m)));
end $$;
