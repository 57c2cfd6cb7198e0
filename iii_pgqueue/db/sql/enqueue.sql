-- Adding jobs. A producer takes no lock that can wait, but for a dedupe key's.

-- 7, 7.0 and "7" are one group. Null if the payload lacks the field.
create or replace function iii._group_of(payload jsonb, field text) returns text
language sql immutable as $$
    select case when field is null then ''
                when jsonb_typeof(payload -> field) = 'number'
                    then trim_scale((payload -> field)::numeric)::text
                else payload ->> field end
$$;

-- iii's priority_field. A payload with no number there has priority 0.
create or replace function iii._priority_of(payload jsonb, field text, cap integer) returns integer
language sql immutable as $$
    select case when payload ->> field ~ '^-?[0-9]{1,255}(\.[0-9]{1,255})?$'
                then greatest(least((payload ->> field)::numeric, cap, 2147483647),
                              -2147483647)::integer
                else 0 end
$$;

-- The producers' entry point. Web servers of older releases call it, so its arguments and answers
-- must stay as they are. A migration holds iii.queues exclusively, so a call that had to wait for
-- one goes on with the new release's routines.
create or replace function iii._insert(
    q text, fn text, ids text, payloads text,
    parents text default null, metadatas text default null, settings text default null
) returns text
language plpgsql as $$
begin
    lock table iii.queues in access share mode;
    return iii._add_jobs(q, fn, ids, payloads, parents, metadatas, settings);
end $$;

-- Every way of enqueueing ends here. The lists have one line per job; all arguments are text, so
-- that any driver can send them. If the jobs' functions differ, `settings` lists them as `functions`.
--
-- Returns null, or JSON: {"existing": id} for a duplicate, or {"refused": why}. A refusal is not
-- raised, since that would abort the caller's transaction.
create or replace function iii._add_jobs(
    q text, fn text, ids text, payloads text, parents text, metadatas text, settings text
) returns text
language plpgsql as $$
declare
    options jsonb := settings;
    bodies constant jsonb[] := string_to_array(payloads, e'\n');
    config record;
    groups text[];
    functions text[];
    bad record;
    holder uuid;
    due timestamptz;
    -- Until we commit, this keeps iii._configure from taking the queue for empty.
    locked constant text := pg_advisory_xact_lock_shared(iii._key('producers', q));
begin
    select type, message_group_field as field, priority_field, max_priority,
           type = 'standard' and num_nonnulls(message_group_field, group_concurrency,
                                              group_rate_limit) > 0 as takes_turns
    into config from iii.queues where name = q;
    if not found then
        return json_build_object('unknown_queue', true, 'refused', format(
            'queue %s is not declared: add it to iii-config.yaml and run iii-pg migrate',
            to_json(q)));
    end if;

    if config.type = 'fifo' and options ? 'debounce' then
        return json_build_object('index', 0, 'refused', format(
            'queue %s is FIFO, and debounce would reorder its jobs', to_json(q)));
    elsif config.type = 'fifo' then
        -- `group_key` is the caller's choice. `group` is for a payload that lacks the field.
        groups := array(select coalesce(options ->> 'group_key', iii._group_of(body, config.field),
                                        options ->> 'group')
                        from unnest(bodies) body);
        select g, n into bad from unnest(groups) with ordinality u (g, n)
        where g is null or octet_length(g) > 512 limit 1;
        if found then
            return json_build_object('index', bad.n - 1, 'refused', format(
                'FIFO queue %s groups its jobs by the payload field %s, which is %s',
                to_json(q), to_json(config.field),
                case when bad.g is null then 'missing or null' else 'over 512 bytes' end));
        end if;
    elsif config.takes_turns then
        groups := array(select coalesce(options ->> 'group_key', iii._turn_group(body, config.field))
                        from unnest(bodies) body);
    end if;

    -- Workers' cursors rely on this: a transaction has its id before it reads the clock or the
    -- sequence, and a job is never due earlier than that.
    if pg_current_xact_id() is not null and options is not null then
        due := coalesce((options ->> 'run_at')::timestamptz,
                        clock_timestamp() + make_interval(
                            secs => coalesce(options ->> 'delay', options ->> 'debounce')::float8));
        if options ? 'functions' then
            functions := array(select jsonb_array_elements_text(options -> 'functions'));
            options := options - 'functions';
        end if;
    end if;

    if options ? 'dedupe_key' then
        holder := iii._take_dedupe_key(q, fn, ids::uuid, options, bodies[1],
                                       nullif(metadatas, '')::jsonb);
        if holder <> ids::uuid then
            return json_build_object('existing', holder);
        end if;
    end if;

    if groups is not null then
        perform iii._keep_up_with_clock('iii._job_seq');
    end if;
    due := greatest(due, clock_timestamp());
    if groups is null and config.priority_field is null and options is null
       and parents is null and metadatas is null and cardinality(bodies) = 1 then
        -- The commonest call. Starting the general statement costs more than its insert does.
        insert into iii._jobs (id, run_at, enqueued_at, stage, priority, queue, function_id, payload)
        values (ids::uuid, due, due, 'ready', 0, q, fn, bodies[1]);
    else
        insert into iii._jobs (id, run_at, enqueued_at, stage, priority, queue, function_id,
                               group_key, max_attempts, parent_id, dedupe_key, payload, metadata,
                               takes_turns, expires_at)
        select id, due, least(due, statement_timestamp()),
               case when g is null then 'ready' else 'parked' end::iii._stage,
               coalesce((options -> 'priority')::integer, case when config.priority_field is null
                   then 0 else iii._priority_of(body, config.priority_field, config.max_priority) end),
               q, coalesce(own_fn, fn), coalesce(g, options ->> 'group_key'), (options -> 'max_attempts')::integer, parent,
               options ->> 'dedupe_key', body, metadata, config.takes_turns,
               due + make_interval(secs => (options ->> 'expires_in')::float8)
        from (select unnest(string_to_array(ids, e'\n')::uuid[]), unnest(bodies), unnest(groups),
                     unnest(string_to_array(parents, e'\n', '')::uuid[]),
                     unnest(string_to_array(metadatas, e'\n', '')::jsonb[]), unnest(functions)
             ) u (id, body, g, parent, metadata, own_fn);
    end if;
    if groups is not null then
        insert into iii._group_checks (queue, group_key)
        select q, g from (select distinct unnest(groups)) u (g);
    end if;
    perform iii._notify_if_idle(q);
    return null;
end $$;

create or replace function iii.enqueue(
    queue text, function_id text, payload jsonb,
    delay interval default null, run_at timestamptz default null, priority integer default 0,
    dedupe_key text default null, dedupe_for interval default null, metadata jsonb default null,
    dedupe_until text default null, debounce interval default null,
    debounce_max interval default null, expires_in interval default null,
    group_key text default null
) returns uuid
language plpgsql as $$
declare
    id constant uuid := iii._uuid7();
    body constant text := coalesce(payload, 'null')::text;
    answer jsonb;
    -- The limits that the Python client checks before it sends anything.
    problem constant text := case
        when queue is null then 'queue is null'
        when coalesce(octet_length(function_id), 0) not between 1 and 512
            then 'function_id must have 1 to 512 bytes'
        when octet_length(dedupe_key) not between 1 and 512
            then 'dedupe_key must have 1 to 512 bytes'
        when octet_length(group_key) not between 1 and 512 then 'group_key must have 1 to 512 bytes'
        when octet_length(body) > 1048576 then 'payload is over 1 MiB'
        when octet_length(metadata::text) > 1048576 then 'metadata is over 1 MiB'
        when jsonb_build_array(payload, metadata)
             @? 'strict $.**{101} ? (@.type() == "array" || @.type() == "object")'
            then 'payload or metadata is over 100 levels deep'
        when jsonb_typeof(metadata) <> 'object' then 'metadata must be a JSON object'
        when delay is not null and run_at is not null then 'give delay or run_at, not both'
        when delay not between '0' and '100 years' then 'delay must be from 0 to 100 years'
        when run_at > '9999-12-31' then 'run_at must be before the year 10000'
        when dedupe_for not between '0' and '100 years' then 'dedupe_for must be from 0 to 100 years'
        when dedupe_for is not null and dedupe_key is null then 'dedupe_for needs a dedupe_key'
        when dedupe_until not in ('started', 'finished')
            then 'dedupe_until must be ''started'' or ''finished'''
        when dedupe_until is not null and dedupe_key is null then 'dedupe_until needs a dedupe_key'
        when dedupe_until is not null and dedupe_for is not null
            then 'give dedupe_for or dedupe_until, not both'
        when debounce not between '0' and '100 years' then 'debounce must be from 0 to 100 years'
        when debounce is not null and dedupe_key is null then 'debounce needs a dedupe_key'
        when debounce is not null and num_nonnulls(delay, run_at, dedupe_for) > 0
            then 'debounce can''t be combined with delay, run_at or dedupe_for'
        when debounce_max is not null and debounce is null then 'debounce_max needs a debounce'
        when debounce_max not between debounce and '100 years'
            then 'debounce_max must be from debounce to 100 years'
        when expires_in <= '0' or expires_in > '100 years'
            then 'expires_in must be over 0, and at most 100 years'
    end;
begin
    if problem is null then
        answer := iii._insert(queue, function_id, id::text, body, null, metadata::text, nullif(
            jsonb_strip_nulls(jsonb_build_object(
                'delay', extract(epoch from delay), 'run_at', run_at,
                'priority', nullif(priority, 0), 'dedupe_key', dedupe_key,
                'dedupe_for', extract(epoch from dedupe_for), 'dedupe_until', dedupe_until,
                'debounce', extract(epoch from debounce),
                'debounce_max', extract(epoch from debounce_max),
                'expires_in', extract(epoch from expires_in), 'group_key', group_key)), '{}')::text);
    end if;
    if problem is not null or answer ? 'refused' then
        raise exception using errcode = 'invalid_parameter_value',
            message = 'iii.enqueue: ' || coalesce(problem, answer ->> 'refused');
    end if;
    return coalesce((answer ->> 'existing')::uuid, id);
end $$;

comment on function iii.enqueue is
    'Adds a job in the current transaction and returns its receipt.';
