-- Ending attempts. Each routine is fenced: it acts only while the job's row names the worker.

create or replace function iii._knock(q text, g text) returns void
language plpgsql as $$
begin
    if g is not null then
        insert into iii._knocks (queue, group_key) values (q, g);
        perform iii._ring(q);
    end if;
end $$;

-- Applies buffered effects: state writes, and follow-up jobs as argument lists of _insert.
create or replace function iii._apply(writes text, children text) returns void
language plpgsql as $$
declare
    c jsonb;
    refusal jsonb;
begin
    if writes is not null then
        perform iii._state_write(writes);
    end if;
    if children is not null then
        for c in select jsonb_array_elements(children::jsonb) loop
            refusal := iii._insert(c ->> 0, c ->> 1, c ->> 2, c ->> 3, c ->> 4, c ->> 5, c ->> 6);
            if refusal is not null then
                raise exception using errcode = 'II001', message = refusal ->> 'refused';
            end if;
        end loop;
    end if;
end $$;

-- Completes all of these jobs, or raises. Returns the FIFO heads among them, as three lists.
create or replace function iii._complete(
    w bigint, worker_name text, ids uuid[], results jsonb,
    out queues text[], out groups text[], out floors bigint[]
)
language plpgsql as $$
declare
    moment constant timestamptz := clock_timestamp();
    moved integer;
begin
    with gone as (
        delete from iii._jobs where id = any (ids) and worker = w and revoked is null
        returning *
    ), kept as (
        insert into iii._finished
        select id, run_at, enqueued_at, started_at, moment, priority, attempt, queue, function_id,
               'completed', worker_name, group_key, dedupe_key, parent_id, payload,
               case when results is not null then results -> id::text end,
               metadata, progress, last_error
        from gone
    )
    select count(*),
           array_agg(queue) filter (where group_key is not null),
           array_agg(group_key) filter (where group_key is not null),
           array_agg(group_floor) filter (where group_key is not null)
    into moved, queues, groups, floors from gone;
    if moved < cardinality(ids) then
        raise exception using errcode = 'II002', message = 'the attempt has lost its claim';
    end if;
end $$;

-- Completes one job outside an exchange: in its own transaction, or apart from its batch.
create or replace function iii._finish(
    w bigint, worker_name text, job uuid, results jsonb, writes text, children text,
    patience_ms integer default null
) returns void
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set jit = off as $$
declare
    head record;
begin
    if patience_ms is not null then
        perform set_config('lock_timeout', patience_ms::text, true);
    end if;
    head := iii._complete(w, worker_name, array[job], results);
    if writes is not null or children is not null then
        perform iii._apply(writes, children);
    end if;
    if head.groups is not null then
        perform iii._knock(head.queues[1], head.groups[1]);
    end if;
end $$;

-- The wait after the nth attempt. It is worked out in logarithms, so no n overflows.
create or replace function iii._backoff(config iii.queues, n integer) returns interval
language sql volatile as $$
    select interval '1 millisecond' * case when config.backoff_ms = 0 then 0 else least(
        config.max_backoff_ms,
        exp(greatest(least(ln(config.backoff_ms) + (n - 1) * ln(config.backoff_multiplier), 50), 0))
            * (1 + random() / 10)) end
$$;

-- Records a live job, which the caller has deleted, as cancelled.
create or replace function iii._file_cancelled(j iii._jobs) returns void
language plpgsql as $$
begin
    insert into iii._finished
    values (j.id, j.run_at, j.enqueued_at, j.started_at, clock_timestamp(), j.priority, j.attempt,
            j.queue, j.function_id, 'cancelled', null, j.group_key, j.dedupe_key, j.parent_id,
            j.payload, null, j.metadata, j.progress, j.last_error);
    perform iii._knock(j.queue, j.group_key);
end $$;

-- Records a live job, which the caller has deleted, as dead.
create or replace function iii._file_dead(j iii._jobs, config iii.queues) returns void
language plpgsql as $$
begin
    insert into iii.dead_letters
    values (j.id, j.queue, j.function_id, j.payload, j.attempt, j.last_error, clock_timestamp(),
            j.group_key is not null and config.on_dead_letter = 'hold', j.group_key, j.dedupe_key,
            j.priority, j.max_attempts, j.seq, j.run_at, j.enqueued_at, j.started_at, j.parent_id,
            j.metadata, j.progress);
    perform iii._knock(j.queue, j.group_key);
    -- A dead-letter function that dies is not told of itself, or it would loop.
    if config.dead_letter_function <> j.function_id then
        perform iii._insert('default', config.dead_letter_function, iii._uuid7()::text,
                            iii._job(j.id::text), j.id::text, null, '{"group": ""}');
    end if;
end $$;

-- Ends an attempt that did not complete, and returns what became of its job.
--   spend an attempt: failed, rejected, timed_out, crashed, cancelled
--   spend none:       snoozed, released (not the job's fault), interrupted (a lost connection)
-- `claimed` is when the attempt began, so that a repeated report can't end the next one.
create or replace function iii._fail(
    w bigint, worker_name text, job uuid, claimed bigint, outcome text, summary text default null,
    detail text default null, seconds float8 default 0, whole_queue boolean default false
) returns text
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    j iii._jobs;
    config iii.queues;
    due timestamptz;
begin
    if outcome in ('interrupted', 'released') and exists (
        select from iii._jobs where id = job and started_at = iii._moment(claimed)
    ) then
        -- The server may not have noticed that the attempt's connection is gone.
        perform iii._terminate(array[iii._key('attempt', w::text || job::text)]);
    end if;
    select * into j from iii._jobs
    where id = job and worker = w and started_at = iii._moment(claimed) for update;
    if not found then
        return 'gone';
    end if;
    if j.revoked is not null and j.revoked <> outcome then
        outcome := j.revoked;
        summary := case outcome when 'cancelled' then 'cancelled while running'
                                else 'timed out, and the handler did not stop' end;
        detail := null;
    elsif outcome = 'interrupted' and j.lapses >= 9 then
        -- Ten in a row are the job's own doing, such as idling past a server limit.
        outcome := 'failed';
    end if;

    if outcome in ('snoozed', 'released', 'interrupted') then
        due := clock_timestamp() + make_interval(secs => seconds);
        update iii._jobs
        set worker = null, attempt = attempt - 1, run_at = due,
            started_at = case when outcome <> 'snoozed' then started_at end,
            lapses = case outcome when 'interrupted' then lapses + 1 else 0 end,
            crashes = case outcome when 'snoozed' then 0 else crashes end
        where id = job;
        if whole_queue then
            update iii.queues set snoozed_until = greatest(snoozed_until, due) where name = j.queue;
        end if;
        perform iii._ring(j.queue);
        return 'waiting';
    end if;

    insert into iii._failures
    values (job, j.started_at, clock_timestamp(), j.attempt, outcome, worker_name,
            coalesce(detail, summary));
    select * into config from iii.queues where name = j.queue;
    if outcome not in ('rejected', 'cancelled')
       and j.attempt - j.attempt_base < coalesce(j.max_attempts, config.max_retries) then
        update iii._jobs
        set worker = null, revoked = null, last_error = summary, lapses = 0,
            run_at = clock_timestamp() + iii._backoff(config, j.attempt - j.attempt_base),
            crashes = case when outcome in ('crashed', 'timed_out') then crashes else 0 end
        where id = job;
        perform iii._ring(j.queue);
        return 'retrying';
    end if;

    delete from iii._jobs where id = job;
    j.last_error := summary;
    if outcome = 'cancelled' then
        perform iii._file_cancelled(j);
        return 'cancelled';
    end if;
    perform iii._file_dead(j, config);
    return 'dead';
end $$;
