-- Queues' settings. Each change is in the audit log, in the same commit.

create or replace function iii._require_queue(q text) returns void
language plpgsql as $$
begin
    if not exists (select from iii.queues where name = q) then
        raise exception using errcode = 'II005', message = format(
            'queue %s is not declared: add it to iii-config.yaml and run iii-pg migrate', to_json(q));
    end if;
end $$;

-- Whether a queue holds nothing. If so, no job can be added to it until we commit.
create or replace function iii._lock_if_empty(q text) returns boolean
language plpgsql as $$
declare
    -- It doesn't wait, since new producers would queue up behind it. `migrate` tries again.
    locked constant boolean := pg_try_advisory_xact_lock(iii._key('producers', q));
begin
    if exists (select from iii._jobs where queue = q)
       or exists (select from iii.dead_letters where queue = q) then
        return false;
    elsif not locked then
        raise exception using errcode = 'lock_not_available', message = format(
            'an open transaction has enqueued jobs on queue %s, so its type can''t change', to_json(q));
    end if;
    return true;
end $$;

-- Writes queue settings (`apply`), adds only the missing queues (`add`), or neither (`check`).
-- Returns the queues that differed.
create or replace function iii._configure(queues jsonb, actor text, mode text) returns text
language plpgsql as $$
declare
    wanted jsonb;
    stored iii.queues;
    new iii.queues;
    changes jsonb;
    report jsonb := '[]';
begin
    for wanted in select e from jsonb_array_elements(queues) e order by e ->> 'name' collate "C" loop
        select * into stored from iii.queues where name = wanted ->> 'name';
        new := jsonb_populate_record(stored, wanted);
        select coalesce(jsonb_object_agg(key, jsonb_build_array(to_jsonb(stored) -> key, value)), '{}')
        into changes from jsonb_each(to_jsonb(new))
        where stored.name is not null and value <> to_jsonb(stored) -> key;
        continue when stored.name is not null and changes = '{}';
        report := report || jsonb_build_object(
            'queue', new.name, 'added', stored.name is null, 'changes', changes);
        continue when mode = 'check' or mode = 'add' and stored.name is not null;

        if stored.name is null then
            new.paused := false;
            insert into iii.queues values (new.*) on conflict do nothing;
            continue when not found;
        elsif changes ?| '{type,message_group_field}' and 'fifo' in (stored.type, new.type)
              and not iii._lock_if_empty(new.name) then
            raise exception using errcode = 'II001', message = format(
                'queue %s holds jobs, so its type and message_group_field can''t change: '
                'let it drain and redrive or discard its dead letters, or declare a new queue',
                to_json(new.name));
        else
            update iii.queues set (
                type, message_group_field, concurrency, max_retries, backoff_ms, backoff_multiplier,
                max_backoff_ms, timeout_ms, poll_interval_ms, on_dead_letter, dead_letter_function,
                rate_limit, keep_completed_days, priority_field, max_priority, group_concurrency,
                group_rate_limit
            ) = (
                new.type, new.message_group_field, new.concurrency, new.max_retries, new.backoff_ms,
                new.backoff_multiplier, new.max_backoff_ms, new.timeout_ms, new.poll_interval_ms,
                new.on_dead_letter, new.dead_letter_function, new.rate_limit,
                new.keep_completed_days, new.priority_field, new.max_priority, new.group_concurrency,
                new.group_rate_limit
            ) where name = new.name;
            update iii.dead_letters set holds_group = false
            where queue = new.name and holds_group and new.on_dead_letter <> 'hold';
        end if;
        insert into iii._audit (actor, action, queue, detail)
        values (actor, 'configure', new.name, case when stored.name is null
                then jsonb_build_object('added', wanted - 'name') else changes end);
        perform pg_notify('iii', '');
    end loop;
    return report;
end $$;

create or replace function iii._set_paused(q text, pause boolean, actor text) returns text
language plpgsql as $$
begin
    perform iii._require_queue(q);
    update iii.queues set paused = pause, snoozed_until = case when pause then snoozed_until end
    where name = q and (paused <> pause or not pause and snoozed_until > clock_timestamp());
    if not found then
        return false;
    end if;
    -- The queue's lock, so that no claim that missed the pause commits after it.
    perform pg_advisory_xact_lock(iii._key('queue', q)), pg_notify('iii', q);
    insert into iii._audit (actor, action, queue)
    values (actor, case when pause then 'pause' else 'resume' end, q);
    return true;
end $$;

create or replace function iii._queue_status(q text) returns text
language sql as $$
    select iii._require_queue(q);
    select json_build_object(
        'queue', q, 'pending', count(*) - count(worker), 'running', count(worker),
        'dlq_count', (select count(*) from iii.dead_letters where queue = q))::text
    from iii._jobs where queue = q
$$;

-- What a worker must know of the queues to buffer an enqueue.
create or replace function iii._group_fields() returns text
language sql stable as $$
    select json_object_agg(name, case type when 'fifo' then message_group_field end)::text
    from iii.queues
$$;
