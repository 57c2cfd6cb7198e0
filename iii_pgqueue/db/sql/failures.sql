-- Attempts that did not complete. The job runs again, or ends.

-- The wait after the nth attempt. It is worked out in logarithms, so no n overflows.
create or replace function iii._backoff(config iii.queues, n integer) returns interval
language sql volatile as $$
    select interval '1 millisecond' * case when config.backoff_ms = 0 then 0 else least(
        config.max_backoff_ms,
        exp(greatest(least(ln(config.backoff_ms) + (n - 1) * ln(config.backoff_multiplier), 50), 0))
            * (1 + random() / 10)) end
$$;

-- Frees a job to run again at `due`, and gives its attempt back.
create or replace function iii._rerun(j iii._jobs, outcome text, due timestamptz) returns void
language plpgsql as $$
begin
    update iii._jobs
    set worker = null, attempt = attempt - 1, run_at = due,
        started_at = case when outcome in ('released', 'interrupted') then started_at end,
        lost_connections = case outcome when 'interrupted' then lost_connections + 1 else 0 end,
        crashes = case outcome when 'snoozed' then 0 when 'process_died' then crashes + 1
                               else crashes end
    where id = j.id returning * into j;
    perform iii._rescheduled(j);
end $$;

-- Records an attempt that was spent, and retries its job or ends it.
create or replace function iii._spend_attempt(
    j iii._jobs, worker_name text, outcome text, summary text, detail text
) returns text
language plpgsql as $$
declare
    config iii.queues;
    fate constant text := case outcome when 'cancelled' then 'cancelled' else 'dead' end;
begin
    insert into iii._failures
    values (j.id, j.started_at, clock_timestamp(), j.attempt, outcome, worker_name,
            coalesce(detail, summary));
    select * into config from iii.queues where name = j.queue;
    if outcome not in ('rejected', 'cancelled')
       and j.attempt - j.attempt_base < coalesce(j.max_attempts, config.max_retries) then
        update iii._jobs
        set worker = null, revoked = null, last_error = summary, lost_connections = 0,
            run_at = clock_timestamp() + iii._backoff(config, j.attempt - j.attempt_base),
            crashes = case when outcome in ('crashed', 'timed_out') then crashes else 0 end
        where id = j.id returning * into j;
        perform iii._rescheduled(j);
        return 'retrying';
    end if;
    update iii._jobs set last_error = summary where id = j.id;
    perform iii._end_jobs_unlocked(array[j.id], fate);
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
    if not found then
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
        return iii._spend_attempt(j, worker_name, outcome, failure ->> 'summary', failure ->> 'detail');
    end if;

    due := clock_timestamp() + make_interval(secs => (failure ->> 'seconds')::float8);
    if (failure -> 'whole_queue')::boolean then
        update iii.queues set snoozed_until = greatest(snoozed_until, due) where name = j.queue;
    end if;
    if (failure -> 'whole_group')::boolean and j.group_key is not null then
        insert into iii._group_snoozes values (due, j.id, j.queue, j.group_key);
    end if;
    perform iii._rerun(j, outcome, due);
    return 'waiting';
end $$;
