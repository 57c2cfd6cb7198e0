-- Workers: joining, heartbeats, and taking back the jobs of those that are gone.

create or replace function iii._refuse_protocol(theirs integer) returns void
language plpgsql as $$
begin
    raise exception using errcode = 'II006', message = format(
        'the database was migrated for worker protocol %s, and this worker has protocol %s, so it '
        'takes no jobs: run the release that migrated it', iii._protocol(), theirs);
end $$;

-- Adds a worker, or updates what it serves. See Declaration in db/workers.py.
create or replace function iii._declare_worker(worker jsonb, joining boolean) returns void
language plpgsql as $$
declare
    me constant iii._workers := jsonb_populate_record(null::iii._workers, worker);
begin
    if me.protocol <> iii._protocol() then
        perform iii._refuse_protocol(me.protocol);
    end if;
    -- The row may be there from an earlier try whose answer was lost.
    if joining then
        insert into iii._workers (id, protocol, supervisor, name, host, pid, queues, functions, schedules)
        values (me.id, me.protocol, me.supervisor, me.name, me.host, me.pid, '{}', '{}', '{}')
        on conflict do nothing;
        insert into iii._heartbeats (worker) values (me.id) on conflict do nothing;
    end if;
    update iii._workers set queues = me.queues, functions = me.functions, schedules = me.schedules,
                            retry_options = coalesce(me.retry_options, '{}')
    where id = me.id;
end $$;

-- Takes back a worker's jobs, but for those in `keep`, which is {id: when it was claimed}.
-- The caller holds the worker's lock. Returns how many they were, and those that died of it. With
-- `only_queue`, it leaves the other queues' jobs.
--
-- With a `cause` the process died, and each job that it held gets a mark. Two marks make a
-- suspect, which runs with no other job in its process: only a death there spends an attempt.
create or replace function iii._take_back(
    me iii._workers, keep jsonb, cause text, overdue boolean, only_queue text default null
) returns jsonb
language plpgsql as $$
declare
    latest iii._slot_holders;
    queues text[] := '{}';
    ids uuid[] := '{}';
    q text;
    j iii._jobs;
    outcome text;
    summary text;
    dead jsonb := '[]';
begin
    for latest in select l.* from iii.queues, lateral (
                      select * from iii._slot_holders where queue = name order by n desc limit 1) l
                  where holders ? me.id::text and name = coalesce(only_queue, name) order by name loop
        queues := queues || latest.queue;
        -- No index has `worker`, but running jobs are at the front and the slot holders bound their count.
        ids := ids || array(
            select id from iii._jobs
            where queue = latest.queue and stage = 'ready' and worker = me.id
            order by priority, run_at, seq limit (latest.holders -> me.id::text ->> 0)::integer);
    end loop;
    ids := array(select id from iii._jobs where id = any (ids)
                   and (keep ->> id::text)::bigint is distinct from iii._micros(started_at));
    if keep is not null then
        -- A worker that lives on must not wait to rejoin for a queue where it has lost nothing.
        queues := array(select distinct queue from iii._jobs where id = any (ids) order by 1);
    end if;
    perform iii._terminate(array(
        select iii._key('attempt', me.id::text || id::text) from unnest(ids) id));

    for j in select * from iii._jobs where id = any (ids) and worker = me.id for update loop
        if j.revoked = 'cancelled' then
            outcome := 'cancelled';
            summary := 'cancelled while running';
        elsif j.revoked is not null or overdue and cardinality(ids) = 1 then
            outcome := 'timed_out';
            summary := 'timed out, and the handler did not stop';
        elsif cause is not null and j.crashes >= 2 then
            outcome := 'crashed';
            summary := 'the process died while it ran only this job: ' || cause;
        else
            -- It keeps its run_at, which is behind the workers' cursors, so they must all rewind.
            perform iii._rerun(j, case when cause is null then 'handed_back' else 'process_died' end,
                               j.run_at, coalesce(cause, 'its worker stopped, or had to connect again'));
            continue;
        end if;
        if iii._spend_attempt(j, me.name, outcome, summary, null) = 'dead' then
            dead := dead || jsonb_build_object(
                'id', j.id, 'queue', j.queue, 'function_id', j.function_id, 'attempt', j.attempt,
                'outcome', outcome, 'summary', summary);
        end if;
    end loop;

    foreach q in array queues loop
        perform pg_advisory_xact_lock(iii._key('queue', q));
        select * into latest from iii._slot_holders where queue = q order by n desc limit 1;
        -- A worker that lives on corrects its own entry in its next exchange.
        perform iii._write_slot_holders(
            latest, q, case when keep is null then latest.holders - me.id::text else latest.holders end,
            0, rewind => ids <> '{}');
        perform pg_notify('iii', q);
    end loop;
    return jsonb_build_object('jobs', cardinality(ids), 'dead', dead);
end $$;

-- Locks out a worker's exchanges, ending one that hangs, and returns its row.
create or replace function iii._lock_worker(w bigint) returns iii._workers
language plpgsql as $$
declare
    key constant bigint := iii._key('worker', w::text);
begin
    if not pg_try_advisory_xact_lock_shared(key) then
        raise exception using errcode = 'lock_not_available', message = 'another process is at it';
    end if;
    if not pg_try_advisory_xact_lock(key) then
        perform iii._terminate(array[key]);
        perform pg_advisory_xact_lock(key);
    end if;
    return (select me from iii._workers me where id = w);
end $$;

-- After a lost connection the worker can't know whether its last exchange committed. This voids
-- any call still in flight and frees the claims that never reached it.
create or replace function iii._rejoin_worker(w bigint, new_epoch integer, keep jsonb) returns void
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set jit = off
set lock_timeout = '2s' as $$
declare
    me constant iii._workers := iii._lock_worker(w);
begin
    if me.id is null or me.supervisor = 0 then
        raise exception using errcode = 'II003', message = 'this worker was presumed dead';
    elsif me.epoch >= new_epoch then
        return;  -- the network held this call up, and a later one has done its work
    end if;
    update iii._workers set epoch = new_epoch, server = default where id = w;
    update iii._heartbeats set seen_at = clock_timestamp() where worker = w;
    perform iii._take_back(me, keep, null, false);
end $$;

-- Removes a worker and frees its jobs. Returns how many it freed.
--
-- If a job's row or a queue is locked, the other queues' jobs are freed all the same. The worker then
-- stays, fenced, silent and with no supervisor, so that any heartbeat finds it and tries again.
create or replace function iii._remove_worker(w bigint, cause text, overdue boolean default false)
returns text
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set jit = off
set lock_timeout = '500ms' as $$
declare
    me constant iii._workers := iii._lock_worker(w);
    -- How it ended, if this is another try.
    ended constant jsonb := coalesce((select status -> 'ended' from iii._heartbeats where worker = w),
                                     jsonb_build_object('cause', cause, 'overdue', overdue));
    taken jsonb;
    jobs integer := 0;
    dead jsonb := '[]';
    q text;
    locked boolean := false;
begin
    if me.supervisor = 0 then
        perform set_config('lock_timeout', '100ms', true);
    end if;
    for q in select queue from iii._slots where worker = w order by 1 loop
        begin
            taken := iii._take_back(me, null, ended ->> 'cause', (ended -> 'overdue')::boolean, q);
            jobs := jobs + (taken -> 'jobs')::integer;
            dead := dead || (taken -> 'dead');
        exception when lock_not_available or deadlock_detected then
            locked := true;
            perform set_config('lock_timeout', '100ms', true);
        end;
    end loop;
    if locked then
        update iii._workers set supervisor = 0, epoch = -1 where id = w;
        update iii._heartbeats
        set seen_at = least(seen_at, clock_timestamp() - interval '1 minute'),
            status = jsonb_build_object('ended', ended)
        where worker = w;
    else
        delete from iii._workers where id = w;
        delete from iii._heartbeats where worker = w;
    end if;
    return jsonb_build_object('jobs', jobs, 'dead', dead);
end $$;

-- The heartbeat of a supervisor's live processes. Returns its workers by pid, the workers that have
-- been silent for too long, and how many suspects its own could run.
create or replace function iii._heartbeat(k bigint, pids integer[], silence_s float8) returns text
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set jit = off set lock_timeout = '1s' as $$
declare
    me iii._workers;
    suspects integer := 0;
begin
    update iii._heartbeats set seen_at = clock_timestamp()
    where worker in (select id from iii._workers where supervisor = k and pid = any (pids));
    select * into me from iii._workers where supervisor = k order by started_at desc limit 1;
    begin
        perform set_config('lock_timeout', '100ms', true);
        select count(*) into suspects from (
            select from iii._jobs
            where queue = any (array(
                      select name from iii.queues where name = any (me.queues) and not paused
                         and (snoozed_until > statement_timestamp()) is not true))
              and crashes >= 2 and run_at <= statement_timestamp() and stage > 'returned'
              and worker is null and function_id = any (me.functions) limit 100) due;
    exception when lock_not_available then
        null;  -- while the jobs are locked, as by VACUUM FULL, workers must still be heard from
    end;
    return json_build_object(
        'own', array(select json_build_object('id', id, 'pid', pid) from iii._workers where supervisor = k),
        'silent', array(
            select json_build_object('id', id, 'name', name, 'tried', supervisor = 0)
            from iii._workers join iii._heartbeats on worker = id
            where seen_at < clock_timestamp() - make_interval(secs => silence_s) or supervisor = 0),
        'suspects', suspects);
end $$;

-- Whether a burst worker should stay: something that it can run is running, due or awaiting a
-- retry, or a group is about to get its head.
create or replace function iii._has_work(w bigint) returns text
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
begin
    return exists (
        select from iii._workers me, iii.queues q
        where me.id = w and q.name = any (me.queues) and not q.paused
          and (q.snoozed_until > statement_timestamp()) is not true and (
            (select 1 from iii._group_checks where queue = q.name limit 1) is not null or
            (select 1 from iii._wait_checks where queue = q.name limit 1) is not null or
            (select 1 from iii._jobs
             where queue = q.name and takes_turns and stage = 'parked' and function_id = any (me.functions)
               and (started_at is not null or run_at <= statement_timestamp())
               and iii._group_snoozed_until(queue, group_key, statement_timestamp()) is null
             limit 1) is not null or
            (select 1 from iii._jobs
             where queue = q.name and stage = 'ready' and function_id = any (me.functions)
               and (started_at is not null or run_at <= statement_timestamp())
             limit 1) is not null));
end $$;
