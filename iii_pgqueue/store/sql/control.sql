-- What operators do. Each action is in the audit log, in the same commit.

create or replace function iii._require_queue(q text) returns void
language plpgsql as $$
begin
    if not exists (select from iii.queues where name = q) then
        raise exception using errcode = 'II005', message = format(
            'queue %s is not declared: add it to iii-config.yaml and run iii-pg migrate', to_json(q));
    end if;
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
        elsif changes ?| '{type,message_group_field}' and (
            exists (select from iii._jobs where queue = new.name)
            or exists (select from iii.dead_letters where queue = new.name)
        ) then
            raise exception using errcode = 'II001', message = format(
                'queue %s holds jobs, so its type and message_group_field can''t change: '
                'let it drain and redrive or discard its dead letters, or declare a new queue',
                to_json(new.name));
        else
            update iii.queues set (
                type, message_group_field, concurrency, max_retries, backoff_ms, backoff_multiplier,
                max_backoff_ms, timeout_ms, poll_interval_ms, on_dead_letter, dead_letter_function,
                rate_limit, keep_completed_days, priority_field, max_priority
            ) = (
                new.type, new.message_group_field, new.concurrency, new.max_retries, new.backoff_ms,
                new.backoff_multiplier, new.max_backoff_ms, new.timeout_ms, new.poll_interval_ms,
                new.on_dead_letter, new.dead_letter_function, new.rate_limit,
                new.keep_completed_days, new.priority_field, new.max_priority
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

-- A running job is only flagged. It keeps its slot and its group until its handler has stopped.
create or replace function iii._cancel(receipt text, even_running text, actor text) returns text
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    job constant uuid := receipt;
    running constant boolean := even_running;
    j iii._jobs;
begin
    select * into j from iii._jobs where id = job;
    if not found then
        return false;
    elsif j.dedupe_key is not null then
        -- These before the job: we may wait here for a producer, and must hold no job row meanwhile.
        delete from iii._unstarted where job_id = job;
        delete from iii._dedupe
        where queue = j.queue and key = j.dedupe_key and job_id = job and expires_at is null;
    end if;
    select * into j from iii._jobs
    where id = job and (worker is null or running and revoked is distinct from 'cancelled')
    for update;
    if not found then
        return false;
    elsif j.worker is null then
        delete from iii._jobs where id = job;
        perform iii._file_cancelled(j);
    else
        update iii._jobs set revoked = 'cancelled' where id = job;
        perform pg_notify('iii_' || j.worker, '');
    end if;
    insert into iii._audit (actor, action, queue, job_id, detail)
    values (actor, 'cancel', j.queue, job, jsonb_build_object('running', j.worker is not null));
    return true;
end $$;

-- Deletes and returns the dead letters that match a filter.
create or replace function iii._take_dead(filter jsonb, action text, actor text)
returns setof iii.dead_letters
language plpgsql set plan_cache_mode = force_custom_plan as $$
begin
    if filter ? 'queue' then
        perform iii._require_queue(filter ->> 'queue');
    end if;
    return query
    with taken as (
        delete from iii.dead_letters
        where id = any (array(select id from iii._matching(filter) where place = 'dead'))
        returning *
    ), logged as (
        insert into iii._audit (actor, action, queue, job_id, detail)
        select actor, action, queue, id,
               jsonb_build_object('function_id', function_id, 'last_error', last_error)
        from taken)
    select * from taken;
end $$;

create or replace function iii._redrive(filter jsonb, actor text) returns text
language plpgsql set jit = off as $$
declare
    -- As for any producer, the transaction's id comes before the clock.
    xid constant xid8 := pg_current_xact_id();
    redriven bigint := 0;
    lane record;
begin
    for lane in
        with back as (
            insert into iii._jobs (
                id, seq, run_at, enqueued_at, stage, priority, attempt, attempt_base, queue,
                function_id, group_key, max_attempts, parent_id, dedupe_key, payload, metadata,
                progress, last_error)
            select id, seq, clock_timestamp(), enqueued_at,
                   case when group_key is null then 'ready' else 'returned' end::iii._stage,
                   priority, attempt, attempt, queue, function_id, group_key, max_attempts,
                   parent_id, dedupe_key, payload, metadata, progress, last_error
            from iii._take_dead(filter, 'redrive', actor) order by seq
            returning queue, group_key)
        select queue, count(*) as jobs,
               array_agg(distinct group_key) filter (where group_key is not null) as groups
        from back group by queue order by queue
    loop
        redriven := redriven + lane.jobs;
        if lane.groups is not null then
            -- A head that is only waiting steps back, and the lowest returned job goes first.
            update iii._jobs set stage = 'returned' where ctid = any (array(
                select (select ctid from iii._jobs
                        where queue = lane.queue and group_key = g and stage > 'returned'
                          and worker is null for update skip locked)
                from unnest(lane.groups) g));
            insert into iii._knocks (queue, group_key) select lane.queue, unnest(lane.groups);
        end if;
        perform iii._ring(lane.queue);
    end loop;
    return redriven;
end $$;

create or replace function iii._discard(filter jsonb, actor text) returns text
language sql as $$
    with filed as (
        insert into iii._finished
        select id, run_at, enqueued_at, started_at, clock_timestamp(), priority, attempt, queue,
               function_id, 'cancelled', null, group_key, dedupe_key, parent_id, payload, null,
               metadata, progress, last_error
        from iii._take_dead(filter, 'discard', actor)
        returning 1)
    select count(*)::text from filed
$$;

create or replace function iii._queue_status(q text) returns text
language sql as $$
    select iii._require_queue(q);
    select json_build_object(
        'queue', q, 'pending', count(*) - count(worker), 'running', count(worker),
        'dlq_count', (select count(*) from iii.dead_letters where queue = q))::text
    from iii._jobs where queue = q
$$;

create or replace function iii._job(receipt text) returns text
language plpgsql stable set enable_seqscan = off set jit = off as $$
begin
    return (select to_jsonb(j)::text from iii.job_status j where id = receipt::uuid);
end $$;

-- What `wait` polls: the payload stays behind.
create or replace function iii._outcome(receipt text) returns text
language plpgsql stable set enable_seqscan = off set jit = off as $$
begin
    return (select json_build_array(status, result, last_error)::text
            from iii.job_status where id = receipt::uuid);
end $$;
