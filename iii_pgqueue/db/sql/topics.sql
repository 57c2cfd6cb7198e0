-- Topics. A message is no row of its own: publishing enqueues one job for each subscription.

-- Stores the subscriptions that are missing and, with `apply`, moves those whose queue differs.
-- Returns each that differed, with its `state`: added, moved, differs, unsubscribed or no_queue.
create or replace function iii._store_subscriptions(declared jsonb, apply boolean, actor text)
returns text
language plpgsql as $$
declare
    wanted record;
    stored iii._subscriptions;
    state text;
    report jsonb := '[]';
begin
    for wanted in select * from jsonb_to_recordset(declared) d (topic text, function_id text, queue text)
                  order by topic collate "C", function_id collate "C" loop
        select * into stored from iii._subscriptions
        where topic = wanted.topic and function_id = wanted.function_id;
        continue when stored.queue = wanted.queue and stored.unsubscribed_at is null;
        if stored.unsubscribed_at is not null then
            state := 'unsubscribed';
        elsif not exists (select from iii.queues where name = wanted.queue) then
            state := 'no_queue';  -- storing it would have every publish to the topic refused
        elsif stored.topic is null then
            insert into iii._subscriptions values (wanted.topic, wanted.function_id, wanted.queue)
            on conflict do nothing;
            continue when not found;
            state := 'added';
        elsif apply then
            update iii._subscriptions set queue = wanted.queue
            where topic = wanted.topic and function_id = wanted.function_id;
            insert into iii._audit (actor, action, queue, detail)
            values (actor, 'subscribe', wanted.queue, to_jsonb(wanted) - 'queue');
            state := 'moved';
        else
            state := 'differs';
        end if;
        report := report || (to_jsonb(wanted) || jsonb_build_object('state', state, 'was', stored.queue));
    end loop;
    return report;
end $$;

-- Ends a subscription, or brings back one that was ended. Returns whether that changed anything, or
-- null if there never was one.
create or replace function iii._set_subscribed(t text, fn text, subscribed boolean, actor text)
returns text
language plpgsql as $$
declare
    q text;
begin
    update iii._subscriptions
    set unsubscribed_at = case when not subscribed then clock_timestamp() end
    where topic = t and function_id = fn and (unsubscribed_at is null) <> subscribed
    returning queue into q;
    if not found then
        return (select false from iii._subscriptions where topic = t and function_id = fn);
    end if;
    insert into iii._audit (actor, action, queue, detail)
    values (actor, case when subscribed then 'subscribe' else 'unsubscribe' end, q,
            jsonb_build_object('topic', t, 'function_id', fn));
    return true;
end $$;

-- {function: queue}. The queue is null if the function was unsubscribed.
create or replace function iii._subscribers(t text) returns text
language plpgsql stable as $$
begin
    return (select coalesce(json_object_agg(function_id, case when unsubscribed_at is null then queue end),
                            '{}')
            from iii._subscriptions where topic = t);
end $$;

create or replace function iii._list_subscriptions() returns text
language plpgsql stable as $$
begin
    return (select coalesce(json_agg(r order by topic, function_id), '[]') from (
        select topic, function_id, queue, subscribed_at, unsubscribed_at,
               (select count(*) from iii._live_workers
                where queue = any (queues) and function_id = any (functions)) as workers,
               exists (select from iii.queues where name = queue) as queue_exists
        from iii._subscriptions) r);
end $$;

create or replace function iii.publish(topic text, payload jsonb, metadata jsonb default null)
returns uuid[]
language plpgsql as $$
declare
    s record;
    receipts uuid[] := '{}';
begin
    if coalesce(octet_length(topic), 0) not between 1 and 512 or jsonb_typeof(metadata) <> 'object' then
        raise exception using errcode = 'invalid_parameter_value',
            message = 'iii.publish: topic must have 1 to 512 bytes, and metadata must be a JSON object';
    end if;
    metadata := coalesce(metadata, '{}') || jsonb_build_object('topic', topic);
    for s in select queue, function_id from iii._subscriptions subscription
             where subscription.topic = publish.topic and unsubscribed_at is null
             order by function_id loop
        receipts := receipts || iii.enqueue(s.queue, s.function_id, payload, metadata => metadata);
    end loop;
    return receipts;
end $$;

comment on function iii.publish is
    'Adds a job for each subscriber of the topic in the current transaction, and returns their receipts.';
