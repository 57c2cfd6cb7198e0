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
--             A kind is `exchange`, `migration`, `unresponsive` or `protocol`.
--   stalls    [{queue, reason, since, jobs}]: its running jobs that can't get on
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
