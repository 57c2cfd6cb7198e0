-- Workers: joining, heartbeats, and taking back the jobs of those that are gone.

create or replace function iii._register(worker jsonb) returns void
language sql as $$
    with joined as (
        insert into iii._workers (id, keeper, name, host, pid, queues, functions, schedules)
        select id, keeper, name, host, pid, queues, functions, schedules
        from jsonb_populate_record(null::iii._workers, worker)
        on conflict do nothing
        returning id)
    insert into iii._heartbeats (worker) select id from joined;
    -- The row may be from an earlier try whose answer was lost.
    select iii._redeclare(worker);
$$;

-- A running worker has gained a queue, a function or a schedule.
create or replace function iii._redeclare(worker jsonb) returns void
language sql as $$
    update iii._workers old
    set queues = new.queues, functions = new.functions, schedules = new.schedules
    from jsonb_populate_record(null::iii._workers, worker) new where old.id = new.id
$$;

-- Takes back a worker's jobs, but for those in `keep`, which is {id: when it was claimed}.
-- The caller holds the worker's lock.
--
-- With a `cause` the process died, and each job that it held gets a mark. Two marks make a
-- suspect, which runs with no other job in its process: only a death there spends an attempt.
create or replace function iii._take_back(
    me iii._workers, keep jsonb, cause text, overdue boolean
) returns integer
language plpgsql as $$
declare
    ledger iii._ledger;
    queues text[] := '{}';
    ids uuid[] := '{}';
    q text;
    j iii._jobs;
begin
    for ledger in select l.* from iii.queues, lateral (
                      select * from iii._ledger where queue = name order by n desc limit 1) l
                  where holders ? me.id::text order by name loop
        queues := queues || ledger.queue;
        -- No index has `worker`, but running jobs are at the front and the ledger bounds their count.
        ids := ids || array(
            select id from iii._jobs
            where queue = ledger.queue and stage = 'ready' and worker = me.id
            order by priority, run_at, seq limit (ledger.holders -> me.id::text ->> 0)::integer);
    end loop;
    ids := array(select id from iii._jobs where id = any (ids)
                   and (keep ->> id::text)::bigint is distinct from iii._micros(started_at));
    perform iii._terminate(array(
        select iii._key('attempt', me.id::text || id::text) from unnest(ids) id));

    for j in select * from iii._jobs where id = any (ids) and worker = me.id for update loop
        if j.revoked is not null or overdue and cardinality(ids) = 1 then
            perform iii._fail(me.id, me.name, j.id, iii._micros(j.started_at), 'timed_out',
                              'timed out, and the handler did not stop');
        elsif cause is not null and j.crashes >= 2 then
            perform iii._fail(me.id, me.name, j.id, iii._micros(j.started_at), 'crashed',
                              'the process died while it ran only this job: ' || cause);
        else
            -- It keeps its place in the queue, behind the cursors, so they must all rewind.
            update iii._jobs
            set worker = null, started_at = null, attempt = attempt - 1,
                crashes = crashes + (cause is not null)::integer
            where id = j.id;
        end if;
    end loop;

    foreach q in array queues loop
        perform pg_advisory_xact_lock(iii._key('queue', q));
        select * into ledger from iii._ledger where queue = q order by n desc limit 1;
        -- A worker that lives on corrects its own entry in its next exchange.
        perform iii._write_ledger(
            ledger, q, case when keep is null then ledger.holders - me.id::text else ledger.holders end,
            0, rewind => ids <> '{}');
        perform pg_notify('iii', q);
    end loop;
    return cardinality(ids);
end $$;

-- Locks out a worker's exchanges, ending one that hangs, and returns its row.
create or replace function iii._seize(w bigint) returns iii._workers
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
create or replace function iii._rejoin(w bigint, new_epoch integer, keep jsonb) returns void
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set jit = off
set lock_timeout = '2s' as $$
declare
    me constant iii._workers := iii._seize(w);
begin
    if me.id is null then
        raise exception using errcode = 'II003', message = 'this worker was presumed dead';
    elsif me.epoch >= new_epoch then
        return;  -- the network held this call up, and a later one has done its work
    end if;
    update iii._workers set epoch = new_epoch, server = default where id = w;
    update iii._heartbeats set seen_at = clock_timestamp() where worker = w;
    perform iii._take_back(me, keep, null, false);
end $$;

-- Removes a worker and frees its jobs. Returns how many it had.
create or replace function iii._retire(w bigint, cause text, overdue boolean default false)
returns text
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set jit = off
set lock_timeout = '500ms' as $$
declare
    me constant iii._workers := iii._seize(w);
begin
    delete from iii._workers where id = w;
    delete from iii._heartbeats where worker = w;
    return case when me.id is null then 0 else iii._take_back(me, null, cause, overdue) end;
end $$;

-- The heartbeat of a keeper's live processes. Returns its workers by pid, the workers that have
-- been silent for too long, and how many suspects its own could run.
create or replace function iii._beat(k bigint, pids integer[], silence_s float8) returns text
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set jit = off set lock_timeout = '1s' as $$
declare
    me iii._workers;
begin
    update iii._heartbeats set seen_at = clock_timestamp()
    where worker in (select id from iii._workers where keeper = k and pid = any (pids));
    select * into me from iii._workers where keeper = k order by started_at desc limit 1;
    return json_build_object(
        'own', array(select json_build_array(id, pid) from iii._workers where keeper = k),
        'silent', array(
            select json_build_array(id, name) from iii._workers join iii._heartbeats on worker = id
            where seen_at < clock_timestamp() - make_interval(secs => silence_s)),
        'suspects', (select count(*) from (
            select from iii._jobs
            where queue = any (array(
                      select name from iii.queues where name = any (me.queues) and not paused
                         and (snoozed_until > statement_timestamp()) is not true))
              and crashes >= 2 and run_at <= statement_timestamp() and stage > 'returned'
              and worker is null and function_id = any (me.functions) limit 100) due));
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
            (select 1 from iii._knocks where queue = q.name limit 1) is not null or
            (select 1 from iii._jobs
             where queue = q.name and stage = 'ready' and function_id = any (me.functions)
               and (started_at is not null or run_at <= statement_timestamp())
             limit 1) is not null));
end $$;

-- What a worker must know of the queues to buffer an enqueue.
create or replace function iii._group_fields() returns text
language sql stable as $$
    select json_object_agg(name, case type when 'fifo' then message_group_field end)::text
    from iii.queues
$$;
