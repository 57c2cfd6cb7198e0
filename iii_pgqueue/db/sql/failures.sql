-- Attempts that did not complete. The job runs again, or ends.

-- The wait after the nth attempt. It is worked out in logarithms, so no n overflows.
create or replace function iii._backoff(config iii.queues, n integer) returns interval
language sql volatile as $$
    select interval '1 millisecond' * case when config.backoff_ms = 0 then 0 else least(
        config.max_backoff_ms,
        exp(greatest(least(ln(config.backoff_ms) + (n - 1) * ln(config.backoff_multiplier), 50), 0))
            * (1 + random() / 10)) end
$$;

-- Frees a job to run again at `due`, gives its attempt back, and records why.
create or replace function iii._rerun(j iii._jobs, cause text, due timestamptz, detail text)
returns void
language plpgsql as $$
begin
    insert into iii._reruns (job_id, started_at, attempt, cause, worker, detail)
    values (j.id, j.started_at, j.attempt, cause,
            (select name from iii._workers where id = j.worker), detail)
    on conflict do nothing;
    update iii._jobs
    set worker = null, attempt = attempt - 1, run_at = due, suspended_at = null,
        due_at = case when due = run_at then due_at end,
        started_at = case when cause in ('released', 'interrupted') then started_at end,
        lost_connections = case cause when 'interrupted' then lost_connections + 1 else 0 end,
        crashes = case cause when 'snoozed' then 0 when 'process_died' then crashes + 1
                             else crashes end
    where id = j.id returning * into j;
    perform iii._rescheduled(j);
end $$;

-- Enqueues a function with the record of a job that has just died.
create or replace function iii._report_death(j iii._jobs, q text, fn text) returns void
language plpgsql as $$
begin
    -- A function that dies is not told of itself, or it would loop. A death must be recorded even
    -- if the function's queue was never declared, and the function must still hear of it.
    if fn <> j.function_id then
        perform iii._add_jobs(coalesce((select name from iii.queues where name = q), 'default'), fn,
                              iii._uuid7()::text, iii._job(j.id::text), j.id::text, null,
                              '{"group": ""}');
    end if;
end $$;

-- Records an attempt that was spent, and retries its job or ends it. `retry_in` is in seconds, and
-- replaces the backoff.
create or replace function iii._spend_attempt(
    j iii._jobs, worker_name text, outcome text, summary text, detail text,
    retry_in float8 default null
) returns text
language plpgsql as $$
declare
    -- See RetryOptions in db/attempts.py.
    options constant jsonb := (select retry_options -> j.function_id from iii._workers
                               where id = j.worker);
    made constant integer := j.attempt - j.attempt_base;
    config iii.queues;
    fate text;
begin
    if j.revoked = 'cancelled' and j.last_error like 'erased%' then
        -- What the handler says may quote what was erased.
        summary := j.last_error;
        detail := null;
    end if;
    select * into config from iii.queues where name = j.queue;
    config.max_retries := coalesce(j.max_attempts, (options ->> 'max_retries')::integer,
                                   config.max_retries);
    config.backoff_ms := coalesce((options ->> 'backoff_ms')::bigint, config.backoff_ms);
    config.max_backoff_ms := greatest(config.max_backoff_ms, (options ->> 'backoff_ms')::bigint);
    fate := case when outcome = 'cancelled' then 'cancelled'
                 when outcome <> 'rejected' and made < config.max_retries then 'retrying'
                 else 'dead' end;
    insert into iii._failures (job_id, started_at, finished_at, attempt, outcome, worker, error,
                               queue, function_id, due_at, died)
    values (j.id, j.started_at, clock_timestamp(), j.attempt, outcome, worker_name,
            coalesce(detail, summary), j.queue, j.function_id, coalesce(j.due_at, j.run_at),
            fate = 'dead');

    if fate = 'retrying' then
        update iii._jobs
        set worker = null, revoked = null, last_error = summary, lost_connections = 0,
            due_at = null, suspended_at = null,
            run_at = clock_timestamp() + coalesce(make_interval(secs => retry_in),
                                                  iii._backoff(config, made)),
            crashes = case when outcome in ('crashed', 'timed_out') then crashes else 0 end
        where id = j.id returning * into j;
        perform iii._rescheduled(j);
        return fate;
    end if;
    update iii._jobs set last_error = summary where id = j.id;
    perform iii._end_jobs_unlocked(array[j.id], fate);
    if fate = 'dead' then
        perform iii._report_death(j, 'default', config.dead_letter_function);
        perform iii._report_death(j, options -> 'on_dead' ->> 0, options -> 'on_dead' ->> 1);
    elsif j.last_error = 'erased' and j.payload = 'null' then
        -- It held its group until now. See erase.sql.
        update iii._finished set group_key = null where id = j.id;
    end if;
    return fate;
end $$;

-- Ends an attempt that did not complete, and returns what became of its job. See Failure in
-- db/attempts.py. `claimed` is when the attempt began, so that a repeated report can't end the next.
create or replace function iii._end_attempt(w bigint, worker_name text, failure jsonb) returns text
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    job constant uuid := failure ->> 'job';
    claimed constant timestamptz := iii._moment((failure -> 'claimed')::bigint);
    outcome text := failure ->> 'outcome';
    j iii._jobs;
    due timestamptz;
begin
    if outcome in ('interrupted', 'released')
       and exists (select from iii._jobs where id = job and started_at = claimed) then
        -- The server may not have noticed that the attempt's connection is gone.
        perform iii._terminate(array[iii._key('attempt', w::text || job::text)]);
    end if;
    select * into j from iii._jobs where id = job and worker = w and started_at = claimed for update;
    if outcome = 'suspended' then
        -- Unlike the other outcomes it has effects, which must not commit if the claim is lost.
        if not found or j.revoked is not null then
            raise exception using errcode = 'II002', message = 'the attempt has lost its claim';
        end if;
        perform iii._suspend(j, failure -> 'wait' ->> 0, (failure -> 'wait' -> 1)::integer);
        return 'suspended';
    elsif not found then
        return 'gone';
    elsif j.revoked is not null and j.revoked <> outcome then
        return iii._spend_attempt(j, worker_name, j.revoked, case j.revoked
            when 'cancelled' then 'cancelled while running'
            else 'timed out, and the handler did not stop' end, null);
    elsif outcome = 'interrupted' and j.lost_connections >= 9 then
        -- Ten in a row are the job's own doing, such as idling past a server limit.
        outcome := 'failed';
    end if;
    if outcome not in ('snoozed', 'released', 'interrupted') then
        return iii._spend_attempt(j, worker_name, outcome, failure ->> 'summary',
                                  failure ->> 'detail', (failure ->> 'retry_in')::float8);
    end if;

    due := clock_timestamp() + make_interval(secs => (failure ->> 'seconds')::float8);
    if (failure -> 'whole_queue')::boolean then
        update iii.queues set snoozed_until = greatest(snoozed_until, due) where name = j.queue;
    end if;
    if (failure -> 'whole_group')::boolean and j.group_key is not null then
        insert into iii._group_snoozes values (due, j.id, j.queue, j.group_key);
    end if;
    perform iii._rerun(j, outcome, due, failure ->> 'summary');
    return 'waiting';
end $$;

-- _end_attempt outside an exchange: in the job's own transaction, or apart from its batch.
create or replace function iii._end_attempt_alone(
    w bigint, worker_name text, failure jsonb, effects jsonb
) returns text
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set jit = off as $$
begin
    if effects is not null then
        -- First, so that a call that is sent again after its answer was lost fails for that reason.
        perform iii._check_claim(w, (failure ->> 'job')::uuid);
        perform iii._apply_effects(effects);
    end if;
    return iii._end_attempt(w, worker_name, failure);
end $$;
