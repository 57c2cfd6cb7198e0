-- What may keep a live job from starting. operations/explain.py puts it in words.
create or replace function iii._obstacles(job uuid) returns json
language sql stable as $$
    select json_build_object(
        'due', coalesce(due_at, run_at) <= statement_timestamp(),
        'paused', paused,
        'snoozed_until', case when snoozed_until > statement_timestamp() then snoozed_until end,
        'served', exists (select from iii._live_workers where queue = any (queues)),
        'handled', exists (select from iii._live_workers
                           where queue = any (queues) and function_id = any (functions)),
        'held_by', (select id from iii.dead_letters
                    where queue = j.queue and group_key = j.group_key and holds_group
                      and j.stage <> 'ready' limit 1),
        'behind', (select id from iii._jobs
                   where queue = j.queue and group_key = j.group_key and stage > 'returned'
                     and id <> j.id and type = 'fifo' order by stage desc, seq desc limit 1),
        'group_limit', case when group_key is not null then iii._group_limit(q, group_key) end,
        'concurrency', case when concurrency <= (
            select sum(held) from iii._slots where queue = j.queue
               and worker in (select id from iii._live_workers)) then concurrency end,
        'rate_limit', case when rate_limit is null then null
            when (iii._rate_allowance(q, statement_timestamp())).allowed = 0 then rate_limit end,
        'suspect', crashes >= 2,
        'full', (select case when bool_and(most is not null) then max(most) end
                 from iii._live_workers l, cast(iii._worker_status(l.id) ->> 'full' as integer) most
                 where queue = any (queues) and function_id = any (functions)),
        'holders', array(select * from iii._waiting_jobs_holders(queue, id)),
        -- For a running job, its own and its worker's. For another, all that bear on its queue.
        'troubles', array(
            select iii._trouble_json(t.name, kind, reason, since, jobs) from iii._troubles() t
            where kind <> 'locked' and queue = any (t.queues) and (j.worker is null
                  or t.worker = j.worker and coalesce(jobs ? j.id::text, kind = 'unresponsive'))
            order by since, t.name),
        'revoked', revoked,
        'worker', (select name from iii._workers where id = j.worker),
        'worker_alive', worker in (select id from iii._live_workers))
    from iii._jobs j join iii.queues q on name = queue where id = job
$$;
