-- Throughput and waiting time, with a bounded amount of work however many jobs have finished.

-- How many jobs a queue finished in [low, high). Up to `cap` they are counted. Past that, the pace
-- of that many jobs in the middle is taken to hold from the first job to the last.
create or replace function iii._finishes(
    q text, low timestamptz, high timestamptz, cap integer, out jobs numeric, out estimated boolean
)
language plpgsql stable as $$
declare
    first timestamptz;
    last timestamptz;
    sample_from timestamptz;
    sample_to timestamptz;
begin
    select count(*), min(finished_at) into jobs, first
    from (select finished_at from iii._finished
          where queue = q and finished_at >= low and finished_at < high
          order by finished_at limit cap + 1) head;
    estimated := jobs > cap;
    if not estimated then
        return;
    end if;
    last := (select max(finished_at) from iii._finished where queue = q and finished_at < high);
    -- The jobs of a batch share one moment, so the sample is of whole batches.
    sample_from := (select max(finished_at) from iii._finished
                    where queue = q and finished_at <= first + (last - first) / 2);
    select max(finished_at) into sample_to
    from (select finished_at from iii._finished
          where queue = q and finished_at > sample_from and finished_at <= last
          order by finished_at limit cap) sample;
    select greatest(jobs, count(*) * extract(epoch from last - first)
                          / extract(epoch from sample_to - sample_from))
    into jobs from iii._finished
    where queue = q and finished_at > sample_from and finished_at <= sample_to;
end $$;

-- A point for each queue and each of the last minutes in which it finished a job. A quiet minute is
-- read whole. The busy ones share a budget of slices and rows. Waits are of each slice's first jobs.
create or replace function iii._report_history(minutes integer, only_queue text) returns text
language plpgsql stable set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set jit = off as $$
declare
    span constant interval := '1 minute';
    quiet constant integer := 200;
    start constant timestamptz := statement_timestamp() - minutes * span;
begin
    return (
        with cells as materialized (
            select name as queue, minute, began, f.estimated as busy
            from (select name from iii.queues
                  where name = coalesce(only_queue, name)
                    and (select max(finished_at) from iii._finished where queue = name) >= start
                  offset 0) active,
                 generate_series(0, minutes - 1) minute,
                 lateral (select start + minute * span) b (began),
                 iii._finishes(name, began, began + span, quiet) f
            where f.jobs > 0
        ), budget as (
            select parts, greatest(150000 / (busy * parts), 20) as cap
            from (select greatest(count(*), 1)::integer from cells where busy) b (busy),
                 lateral (select least(greatest(720 / busy, 2), 120)) p (parts)
        ), slices as (
            select queue, minute, f.*, array(
                select date_part('epoch', started_at - run_at)
                from (select started_at, run_at, status from iii._finished
                      where queue = cells.queue and finished_at >= low and finished_at < high
                      order by finished_at limit 120 / pieces) head
                where status = 'completed') as waits
            from cells, budget, lateral (select case when busy then parts else 1 end) p (pieces),
                 generate_series(0, pieces - 1) n,
                 lateral (select began + span * n / pieces, began + span * (n + 1) / pieces
                         ) b (low, high),
                 iii._finishes(queue, low, high, case when busy then cap else quiet end) f
        ), points as (
            select queue, minute, round(sum(jobs)) as jobs, bool_or(estimated) as estimated
            from slices group by 1, 2
        ), waits as (
            select queue, minute,
                   percentile_disc(0.5) within group (order by wait) as wait_p50,
                   percentile_disc(0.95) within group (order by wait) as wait_p95
            from slices, unnest(waits) wait group by 1, 2)
        select json_build_object('start', start, 'minutes', minutes, 'points', array(
            select to_json(p) from (select * from points left join waits using (queue, minute)
                                    order by 1, 2) p)));
end $$;
