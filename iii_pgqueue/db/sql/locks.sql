-- Who holds the lock that a job or a worker waits for. It only reads.

-- A session in words. pg_blocking_pids gives 0 for a prepared transaction.
create or replace function iii._session_words(session integer) returns text
language sql stable as $$
    select case when coalesce(session, 0) = 0 then 'a prepared transaction'
        else 'session ' || session || coalesce((
            select ' (' || nullif(concat_ws(', ', usename, nullif(application_name, '')), '') || ')'
            from pg_stat_activity where pid = session), '') end
$$;

-- This database's locks, with an advisory lock's key put together again.
create or replace function iii._locks()
returns table (pid integer, transaction text, granted boolean, mode text, relation oid,
               whole_table boolean, xid xid, key bigint)
language sql as $$
    select pid, virtualtransaction, granted, mode, relation, locktype = 'relation', transactionid,
           case when locktype = 'advisory' and objsubid = 1 then classid::bigint << 32 | objid::bigint end
    from pg_locks
    where database is null or database = (select oid from pg_database where datname = current_database())
$$;

-- The running job whose transaction holds one of these advisory locks. It reads every live job.
create or replace function iii._job_with_lock(keys bigint[]) returns uuid
language plpgsql set lock_timeout = '50ms' set jit = off as $$
begin
    return (select id from iii._jobs
            where worker is not null and iii._key('attempt', worker::text || id::text) = any (keys) limit 1);
exception when lock_not_available then
    return null;
end $$;

-- For each of a worker's jobs that waits for a lock: {job: {holder, transaction, relation}}. The
-- holder is the one at the end of the chain, which itself waits for nobody.
create or replace function iii._lock_waits(w bigint, ids uuid[]) returns text
language sql set jit = off as $$
    with recursive locks as materialized (select * from iii._locks()),
    waiters as (
        select id, mark.pid from unnest(ids) id, unnest('{attempt,recording}'::text[]) kind, locks mark
        where mark.key = iii._key(kind, w::text || id::text) and mark.granted
          and mark.pid in (select pid from locks where not granted)),
    blockers as materialized (
        select pid, pg_blocking_pids(pid) as pids from locks where not granted and exists (select from waiters)),
    chain (id, waiter, pid) as (
        select id, pid, pid from waiters
        union
        select id, waiter, unnest(pids) from chain join blockers using (pid)),
    roots as (
        select distinct on (id) id, waiter, pid from chain
        where pid not in (select pid from blockers) order by id, pid),
    holders as materialized (
        select pid, min(transaction) as transaction, coalesce('job ' || case
                   when count(key) filter (where mode = 'ExclusiveLock') > 0
                   then iii._job_with_lock(array_agg(key) filter (where key is not null)) end,
                   iii._session_words(pid)) as holder
        from (select distinct pid from roots) r left join locks using (pid) group by pid)
    select coalesce(json_object_agg(id, json_build_object(
        'holder', holder, 'transaction', transaction,
        -- Whoever waits for a row holds, or waits for, an exclusive lock on its place in the table.
        'relation', (select relation::regclass::text from locks
                     where locks.pid = waiter and relation is not null
                       and (not granted or mode in ('ExclusiveLock', 'AccessExclusiveLock'))
                     order by granted limit 1))), '{}')::text
    from roots join holders using (pid)
$$;

-- The open transactions that keep waiting jobs of a queue from being claimed, among the first 1,000
-- or, with a `job`, that one: they have locked its row, as a cancel does, or have enqueued its dedupe
-- key again. A claim locks rows too, and is known by its lock on the queue.
create or replace function iii._waiting_jobs_holders(q text, job uuid) returns setof text
language sql set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
    with jobs as (
        select id, xmax, worker, run_at, dedupe_key from iii._jobs where id = job
        union all
        (select id, xmax, worker, run_at, dedupe_key from iii._jobs
         where job is null and queue = q and stage = 'ready' order by priority, run_at, seq limit 1000)
    ), lockers as materialized (
        select xmax from jobs where worker is null and run_at <= statement_timestamp() and xmax <> 0
    ), locks as materialized (
        select * from iii._locks() where granted and exists (select from lockers))
    select iii._session_words(pid) from locks
    where xid in (select xmax from lockers)
      and transaction not in (select transaction from locks where key = iii._key('queue', q))
    union
    select 'a transaction that has enqueued the same dedupe key'
    from jobs where dedupe_key is not null and worker is null
     and exists (select from iii._unstarted where job_id = id and put_off_at is not null)
$$;

-- What keeps workers from claiming, as [{holder, session, what, queue}]: a lock on one of our tables
-- that stops writes, as VACUUM FULL's does, the lock that a migration takes on all claims, or that
-- of one of `queues`. It reads none of our tables, so it answers while they are locked.
create or replace function iii._claim_locks(queues jsonb) returns text
language sql as $$
    select coalesce(json_agg(json_build_object(
        'holder', iii._session_words(pid), 'session', pid, 'what', what, 'queue', queue)), '[]')::text
    from (
        select pid, q as queue, coalesce(min('iii.' || relname), case when q is null then 'all claims' else 'the queue' end) as what
        from iii._locks() l
        left join pg_class c on c.oid = relation and relnamespace = 'iii'::regnamespace and relkind = 'r'
        left join jsonb_array_elements_text(queues) q on key = iii._key('queue', q)
        where granted and mode in ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
          and (c.oid is not null and whole_table or q is not null
               or key = iii._key('claims', '') and mode = 'ExclusiveLock')
        group by pid, q) held
$$;

-- Marks a transaction that records something for a job, so that _lock_waits can find it.
create or replace function iii._mark_recording(w bigint, job uuid) returns boolean
language sql as $$
    select pg_try_advisory_xact_lock_shared(iii._key('recording', w::text || job::text))
$$;

-- Begins a transaction that records one attempt's outcome apart from its exchange. It waits only
-- briefly, whatever the role's settings.
create or replace function iii._begin_recording(w bigint, job uuid, lock_timeout_ms text) returns void
language sql as $$
    select set_config('lock_timeout', lock_timeout_ms, true), set_config('statement_timeout', '0', true),
           iii._mark_recording(w, job)
$$;
