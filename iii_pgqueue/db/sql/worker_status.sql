-- What workers say about themselves: whether they are leaving, and what keeps them or their jobs
-- from getting on. worker/monitor.py finds it, and operations/explain.py puts it in words.

create or replace function iii._set_worker_status(w bigint, new_status jsonb) returns void
language sql set lock_timeout = '500ms' as $$
    update iii._heartbeats set status = new_status where worker = w
$$;

-- A worker's state. Each `since` is in seconds since 1970, by the worker's clock.
--
--   alive     whether it is heard from, and has this release's protocol
--   draining  whether it has stopped claiming, to leave
--   full      its --max-running, if it has reached that
--   troubles  [{kind, queue, reason, since}]: why it claims nothing, from one queue or (null) any.
--             A kind is `exchange`, `migration`, `locked` (of some jobs), `unresponsive` or `protocol`.
--   stalls    [{kind, queue, reason, since, jobs}]: its running jobs that can't get on. A kind is
--             `lock`, `pool` (other jobs hold all the connections), `database` or `recording`.
--
-- What a silent worker said last is left out, since it is no longer known to be so.
create or replace function iii._worker_status(w bigint) returns jsonb
language sql stable as $$
    select '{"draining": false, "full": null, "troubles": [], "stalls": []}'::jsonb
        || jsonb_build_object('alive', id in (select id from iii._live_workers))
        || case when seen_at <= statement_timestamp() - interval '15 seconds' then '{}'
                when protocol = iii._protocol() then status
                else jsonb_build_object('troubles', jsonb_build_array(jsonb_build_object(
                    'kind', 'protocol', 'queue', null, 'since', null, 'reason', format(
                        'it has protocol %s, and the database was migrated for protocol %s',
                        protocol, iii._protocol())))) end
    from iii._workers join iii._heartbeats on worker = id where id = w
$$;

-- Every worker's troubles and stalls, a row each. `queues` are those that it bears on, and `jobs`
-- is null for a trouble.
create or replace function iii._troubles()
returns table (worker bigint, name text, supervisor bigint, queues text[], kind text, reason text,
               since float8, jobs jsonb)
language sql stable as $$
    select id, name, supervisor,
           case when t ->> 'queue' is null then queues else array[t ->> 'queue'] end,
           t ->> 'kind', t ->> 'reason', (t ->> 'since')::float8, t -> 'jobs'
    from iii._workers, iii._worker_status(id) status,
         jsonb_array_elements((status -> 'troubles') || (status -> 'stalls')) t
$$;

-- One of those rows as operations/explain.py takes it.
create or replace function iii._trouble_json(worker text, kind text, reason text, since float8, jobs jsonb)
returns jsonb
language sql immutable as $$
    select jsonb_build_object('worker', worker, 'kind', kind, 'reason', reason, 'since', since,
                              'jobs', jsonb_array_length(jobs), 'job', jobs -> 0)
$$;

-- Those of one supervisor's workers or, with null, of all.
create or replace function iii._report_troubles(k bigint) returns text
language sql stable set jit = off as $$
    select coalesce(jsonb_agg(iii._trouble_json(name, kind, reason, since, jobs)
                              || jsonb_build_object('queues', queues) order by since, name), '[]')::text
    from iii._troubles() where k is null or supervisor = k
$$;

-- Why a worker may find nothing to claim in queues that have due jobs: {queue: {functions that no
-- live worker of it has, held_groups, holders}}. Such jobs gather at the front, so it reads only that.
create or replace function iii._left_waiting(w bigint) returns text
language sql set enable_seqscan = off set enable_bitmapscan = off set jit = off
set lock_timeout = '100ms' as $$
    select coalesce(json_object_agg(q, json_build_object(
        'functions', array(
            select function_id from (
                select distinct function_id from (
                    (select function_id, run_at from iii._jobs where queue = q and stage = 'ready'
                     order by priority, run_at, seq limit 1000)
                    union all
                    -- Where groups take turns, each group's row lists the functions of its due jobs.
                    select unnest(g.functions), '-infinity'
                    from (select functions from iii._groups where queue = q limit 1000) g) front
                where run_at <= statement_timestamp() and function_id <> all (me.functions)) lacking
            where not exists (select from iii._live_workers l
                              where q = any (l.queues) and function_id = any (l.functions))
            order by 1),
        'held_groups', (select count(distinct group_key) from iii.dead_letters
                        where queue = q and holds_group),
        'holders', array(select * from iii._waiting_jobs_holders(q, null) order by 1))), '{}')::text
    from iii._workers me, unnest(me.queues) q where id = w
$$;
