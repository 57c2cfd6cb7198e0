-- What a running attempt, or the worker on its behalf, asks of the database.

create or replace function iii._check_claim(w bigint, job uuid) returns void
language plpgsql as $$
begin
    if not exists (select from iii._jobs where id = job and worker = w and revoked is null) then
        raise exception using errcode = 'II002', message = 'the attempt has lost its claim';
    end if;
end $$;

create or replace function iii._refuse_commit() returns void
language plpgsql as $$
begin
    raise exception using errcode = 'II004',
        message = 'a handler may not commit the job''s transaction: it commits with the job';
end $$;

-- For a transaction whose waits stall an event loop.
create or replace function iii._shorten_lock_timeout() returns text
language sql as $$
    select set_config('lock_timeout', '20ms', true)
$$;

-- Starts the job's own transaction. The lock marks it, so that _terminate can find it.
create or replace function iii._begin_attempt(
    w bigint, job uuid, effects jsonb, stalls_loop boolean
) returns void
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    mark constant bigint := iii._key('attempt', w::text || job::text);
begin
    if stalls_loop then
        perform iii._shorten_lock_timeout();
    end if;
    -- Found out here it is an outage. Found out by the handler's first write, it would be a failure.
    if current_setting('transaction_read_only')::boolean then
        raise exception using errcode = 'read_only_sql_transaction',
            message = 'the server is read-only';
    end if;
    if not pg_try_advisory_xact_lock(mark) then
        -- An earlier try lost its connection, and the server has not noticed. It may hold our keys.
        perform iii._check_claim(w, job), iii._terminate(array[mark]), pg_advisory_xact_lock(mark);
    end if;
    perform iii._check_claim(w, job);
    if effects is not null then
        perform iii._apply_effects(effects);
    end if;
end $$;

-- Ends an attempt's transaction, and takes away its right to commit.
create or replace function iii._revoke_attempt(w bigint, job uuid, claimed bigint, outcome text)
returns void
language plpgsql set enable_seqscan = off set jit = off set lock_timeout = '1s' as $$
begin
    if exists (select from iii._jobs
               where id = job and worker = w and started_at = iii._moment(claimed)) then
        perform iii._terminate(array[iii._key('attempt', w::text || job::text)]);
        update iii._jobs set revoked = outcome
        where id = job and worker = w and started_at = iii._moment(claimed) and revoked is null;
    end if;
end $$;

create or replace function iii._cancelled_among(w bigint, ids uuid[]) returns text
language plpgsql set enable_seqscan = off set jit = off as $$
begin
    return to_json(array(
        select id from iii._jobs where id = any (ids) and worker = w and revoked = 'cancelled'));
end $$;

create or replace function iii._record_progress(w bigint, job uuid, value jsonb) returns void
language plpgsql set enable_seqscan = off set jit = off set lock_timeout = '2s' as $$
begin
    update iii._jobs set progress = value where id = job;
    perform iii._check_claim(w, job);
end $$;

-- Fenced too, so that an attempt that has lost its claim does not go on to the external call.
create or replace function iii._read_step(w bigint, job uuid, step text) returns text
language plpgsql set enable_seqscan = off set jit = off as $$
begin
    perform iii._check_claim(w, job);
    return (select value::text from iii._steps where job_id = job and name = step);
end $$;

create or replace function iii._record_step(w bigint, job uuid, step text, result jsonb) returns text
language plpgsql set enable_seqscan = off set jit = off set lock_timeout = '2s' as $$
begin
    perform from iii._jobs where id = job for share;
    insert into iii._steps (job_id, name, value) values (job, step, result) on conflict do nothing;
    return iii._read_step(w, job, step);
end $$;
