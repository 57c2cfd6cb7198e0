-- What `iii_pgqueue.testing` asks of the database.

-- The jobs that wait, in the order in which they were enqueued.
create or replace function iii._enqueued(fn text) returns text
language sql stable as $$
    select coalesce(json_agg(s order by j.seq), '[]')::text
    from iii._jobs j join iii.job_status s using (id)
    where j.worker is null and (fn is null or j.function_id = fn)
$$;

-- The queues that may have a job for `drain`, longest waiting first. Rate limits are lifted.
create or replace function iii._drain_queues(w bigint) returns text
language sql as $$
    delete from iii._starts;
    delete from iii._group_starts;
    -- A test moves jobs in time without telling their groups.
    update iii._groups g set wake_at = clock_timestamp()
    where turn_at is null and exists (
        select from iii._jobs where queue = g.queue and group_key = g.group_key
           and takes_turns and stage = 'parked' and run_at <= statement_timestamp());
    select to_json(array(
        select queue from (
            select queue, run_at from iii._jobs, iii._workers me
            where me.id = w and (stage = 'ready' or takes_turns) and worker is null
              and run_at <= clock_timestamp() and function_id = any (me.functions)
            union all
            select queue, at from iii._wait_checks
            union all
            select queue, at from iii._group_checks) due
        group by queue order by min(run_at)))::text
$$;

-- An exchange's claim alone. A test is its only worker, so it may have any isolation level.
create or replace function iii._drain_claim(w bigint, want jsonb) returns text
language sql as $$
    select e'{}\n' || iii._claim(me, want, null, null) from iii._workers me where id = w
$$;

-- Makes the next retry due now or, with `scheduled`, whichever job is next. Says if there was one.
create or replace function iii._drain_skip_wait(w bigint, scheduled boolean, snoozed uuid[])
returns text
language sql as $$
    with woken as (
        update iii.queues set snoozed_until = null where scheduled and snoozed_until is not null
        returning 1
    ), groups_woken as (
        delete from iii._group_snoozes where scheduled returning 1
    ), hurried as (
        update iii._jobs set run_at = clock_timestamp() where id = (
            select j.id from iii._jobs j, iii._workers me, iii.queues q
            where me.id = w and q.name = j.queue and not q.paused
              and (stage = 'ready' or takes_turns) and worker is null and function_id = any (me.functions)
              and run_at > statement_timestamp() and suspended_at is null
              and (scheduled or attempt > attempt_base and j.id <> all (snoozed))
            order by run_at, seq limit 1)
        returning 1)
    select (exists (select from woken) or exists (select from groups_woken)
            or exists (select from hurried))::text
$$;

-- Lets time pass until the next job is due, by moving every deadline closer. Returns how many of the
-- `most` seconds are left.
create or replace function iii._drain_advance(most float8) returns text
language plpgsql as $$
declare
    moment constant timestamptz := clock_timestamp();
    seconds constant float8 := least(most, extract(epoch from least(
        (select min(run_at) from iii._jobs where run_at > moment and run_at < iii._never()),
        (select min(snoozed_until) from iii.queues where snoozed_until > moment),
        (select min(until) from iii._group_snoozes where until > moment)) - moment));
    step constant interval := make_interval(secs => seconds);
begin
    update iii._jobs set run_at = case when run_at < iii._never() then run_at - step else run_at end,
                         due_at = due_at - step, expires_at = expires_at - step,
                         enqueued_at = enqueued_at - step, suspended_at = suspended_at - step;
    update iii._steps set deadline = deadline - step, started_at = started_at - step,
                          finished_at = finished_at - step;
    update iii._signals set sent_at = sent_at - step;
    update iii._dedupe set expires_at = expires_at - step where expires_at is not null;
    update iii.queues set snoozed_until = snoozed_until - step where snoozed_until is not null;
    update iii._group_snoozes set until = until - step;
    update iii._groups set wake_at = wake_at - step where wake_at is not null;
    return most - seconds;
end $$;

-- Forgets every job and state key. The queues' settings stay, and so do running workers.
create or replace function iii._reset() returns void
language sql as $$
    delete from iii._jobs;
    delete from iii._finished;
    delete from iii._failures;
    delete from iii.dead_letters;
    delete from iii._group_checks;
    delete from iii._groups;
    delete from iii._group_starts;
    delete from iii._group_snoozes;
    delete from iii._dedupe;
    delete from iii._unstarted;
    delete from iii._steps;
    delete from iii._children;
    delete from iii._signals;
    delete from iii._wait_checks;
    delete from iii._reruns;
    delete from iii._starts;
    delete from iii._schedules;
    delete from iii._subscriptions where unsubscribed_at is not null;
    delete from iii._figures;
    delete from iii._counted;
    delete from iii._audit;
    delete from iii.state;
    update iii.queues set paused = false, snoozed_until = null
    where paused or snoozed_until is not null;
$$;
