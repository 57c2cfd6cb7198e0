-- The worker's round trip: end attempts, apply their effects, advance groups and claim.

-- The calling worker's row. Raises unless it may go on working.
create or replace function iii._exchanging_worker(w bigint, worker_epoch integer)
returns iii._workers
language plpgsql as $$
declare
    me iii._workers;
begin
    if current_setting('transaction_isolation') <> 'read committed' then
        raise exception using errcode = 'invalid_transaction_state',
            message = 'a worker needs READ COMMITTED';
    end if;
    -- Whoever takes back this worker's jobs holds the lock exclusively.
    if pg_try_advisory_xact_lock_shared(iii._key('worker', w::text)) then
        select * into me from iii._workers where id = w and epoch = worker_epoch;
    end if;
    if me.id is null then
        raise exception using errcode = 'II003', message = 'this worker was presumed dead';
    elsif me.protocol <> iii._protocol() then
        perform iii._refuse_protocol(me.protocol);
    elsif me.server <> pg_postmaster_start_time() then
        -- A pooler hid a failover. Commits may be lost, so the worker must join again.
        raise exception using errcode = 'connection_failure', message = 'the server has changed';
    end if;
    -- Unpacked once here, not once for each job that is compared with it.
    me.functions := me.functions[:];
    return me;
end $$;

-- See `exchange` in db/exchange.py. `wants` is sorted by queue, and names every queue that a
-- completed job came from. Returns a line of JSON, and then each queue's claim.
create or replace function iii._exchange(
    w bigint, worker_epoch integer, completed uuid[], results jsonb, effects jsonb, failures jsonb,
    wants jsonb, wait_ms text
) returns text
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set enable_hashjoin = off set enable_mergejoin = off set jit = off
set lock_timeout = '20ms' as $$
declare
    -- Both are read before this transaction has an id; the cursor depends on that.
    began constant bigint := iii._micros(clock_timestamp());
    newest constant bigint := pg_sequence_last_value('iii._job_seq');
    me constant iii._workers := iii._exchanging_worker(w, worker_epoch);
    heads record;
    queues text[];
    groups text[];
    floors jsonb[];
    fates json;
    answer text;
    want jsonb;
begin
    if completed is not null then
        heads := iii._end_jobs(completed, 'completed', w, me.name, results);
        queues := heads.queues;
    end if;
    if effects is not null then
        perform iii._apply_effects(effects);
    end if;
    if failures is not null then
        select json_agg(iii._end_attempt(w, me.name, f)) into fates
        from jsonb_array_elements(failures) f;
    end if;

    -- What could block is behind us. From here we wait only for our turn at each queue.
    answer := set_config('lock_timeout', wait_ms, true);
    answer := json_build_object('began', began, 'newest_seq', newest, 'fates', fates);
    for i in 0 .. jsonb_array_length(wants) - 1 loop
        want := wants -> i;
        if queues is null then
            null;
        elsif want ->> 'queue' = all (queues) then
            groups := heads.groups;
            floors := heads.floors;
        else
            select array_agg(g), array_agg(f) into groups, floors
            from unnest(queues, heads.groups, heads.floors) u (q, g, f) where q = want ->> 'queue';
        end if;
        answer := answer || e'\n' || iii._claim(me, want, groups, floors);
    end loop;
    return answer;
end $$;

-- _exchange, for a connection that has no transaction open. See LongAnswerCall in db/call.py.
create or replace procedure iii._exchange_and_commit(
    w bigint, worker_epoch integer, completed uuid[], results jsonb, effects jsonb, failures jsonb,
    wants jsonb, wait_ms text, inout answer text
)
language plpgsql as $$
begin
    if current_setting('transaction_isolation') <> 'read committed' then
        commit;
        set transaction isolation level read committed;
    end if;
    answer := iii._exchange(w, worker_epoch, completed, results, effects, failures, wants, wait_ms);
    -- A shorter one stays in the server's own 8 kB buffer until the commit.
    if octet_length(answer) > 4000 then
        if getdatabaseencoding() <> 'UTF8' then
            perform convert_to(answer, 'UTF8');  -- an answer that can't be sent must not commit
        end if;
        commit;
    end if;
end $$;
