-- Waking idle workers. NOTIFY makes commits take turns, so producers send it only when a worker is
-- asleep. A worker says that it is by holding the queue's wake-up lock, an advisory lock.

-- Idle workers hold the lock exclusively. If we get it shared, none is asleep, so we skip NOTIFY.
-- A worker that wants to sleep then can't get the lock, and polls until we commit.
--
-- A transaction that has sent a NOTIFY can't be prepared, and we can't know whether this one will be.
-- That must not depend on whether a worker happens to be idle. So where the server allows two-phase
-- commit, we always notify or, with `set iii.notify = off`, never do.
create or replace function iii._notify_if_idle(queue text) returns void
language plpgsql as $$
begin
    if nullif(current_setting('iii.notify', true), '')::boolean is false then
        return;
    elsif not pg_try_advisory_xact_lock_shared(iii._key('wake-up', queue)) then
        perform pg_notify('iii', queue);
    elsif current_setting('max_prepared_transactions') <> '0' then
        perform pg_notify('iii_nobody', '');
    end if;
end $$;

-- Called on a LISTEN connection by a worker about to sleep. Says who holds each queue's lock now.
create or replace function iii._take_wakeup_locks(queues jsonb) returns text
language sql as $$
    select json_object_agg(queue, case
        when pg_try_advisory_lock(iii._key('wake-up', queue)) then 'us'
        when pg_try_advisory_xact_lock_shared(iii._key('wake-up', queue)) then 'producer'
        else 'peer' end)::text
    from jsonb_array_elements_text(queues) queue
$$;

-- Other idle workers rely on our holding the lock, so they are told to take it over.
create or replace function iii._release_wakeup_locks(queues jsonb) returns void
language plpgsql as $$
begin
    perform pg_advisory_unlock(iii._key('wake-up', queue)), pg_notify('iii_wakeup_locks', queue)
    from jsonb_array_elements_text(queues) queue;
end $$;
