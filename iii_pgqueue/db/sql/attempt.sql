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

-- What this transaction has done since it began, as [commands that wrote, other locks]. Two answers
-- differ if it did something in between; PostgreSQL has no plainer way to ask, once it has written.
--
-- The first number comes from the command id of a row that this inserts, which itself counts as one
-- command. It is 0 until something else has written. The caller rolls the row back.
create or replace function iii._transaction_effects() returns text
language plpgsql as $$
declare
    base constant jsonb := coalesce(nullif(current_setting('iii.effects_base', true), ''), '[0, 2]');
    commands bigint := 0;
    locks constant bigint := count(*) - (base -> 1)::bigint from pg_locks
        where pid = pg_backend_pid() and (locktype = 'advisory' or locktype = 'relation'
              and mode not in ('AccessShareLock', 'RowShareLock')
              and (mode <> 'RowExclusiveLock' or relation in (select ftrelid from pg_foreign_table)));
begin
    -- A write to a Citus shard or a foreign table takes no transaction id here, but the first one
    -- takes a lock.
    if pg_current_xact_id_if_assigned() is not null or locks > 0 then
        insert into iii._command_probe default values returning cmin::text::bigint + 1 into commands;
    end if;
    return jsonb_build_array(commands - (base -> 0)::bigint, locks);
end $$;

-- Starts the job's own transaction. The attempt's lock marks it, so that _terminate can find it.
--
-- With a claim that is `fresh`, taking two locks is as a rule all that there is to do. Checking the
-- claim only spares useless work, since the commit is fenced.
create or replace function iii._begin_attempt(w bigint, job uuid, effects jsonb, fresh boolean)
returns void
language plpgsql as $$
begin
    if not (fresh and effects is null and current_setting('transaction_read_only') = 'off'
            and pg_current_xact_id_if_assigned() is null
            and pg_try_advisory_xact_lock_shared(iii._key('cancel', job::text))
            and pg_try_advisory_xact_lock(iii._key('attempt', w::text || job::text))) then
        perform iii._begin_attempt_checked(w, job, effects);
    end if;
end $$;

create or replace function iii._begin_attempt_checked(w bigint, job uuid, effects jsonb) returns void
language plpgsql set enable_seqscan = off set jit = off set lock_timeout = 0 as $$
declare
    mark constant bigint := iii._key('attempt', w::text || job::text);
    -- This waits for an open transaction that has cancelled the job. See _cancel_each.
    done text := pg_advisory_xact_lock_shared(iii._key('cancel', job::text));
begin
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
    -- The buffered effects are accounted for, and a test's own writes are not the job's.
    if pg_current_xact_id_if_assigned() is not null then
        perform set_config('iii.effects_base', '[0, 0]', true);
        done := iii._transaction_effects();
        delete from iii._command_probe;  -- one more command
        perform set_config('iii.effects_base', jsonb_build_array(
            (done::jsonb -> 0)::bigint + 1, done::jsonb -> 1)::text, true);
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
    update iii._jobs set progress = value where id = job and iii._mark_recording(w, job);
    perform iii._check_claim(w, job);
end $$;
