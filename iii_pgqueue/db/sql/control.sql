-- What operators do. Each action is in the audit log, in the same commit.

-- Cancels those of these jobs that it can, and returns them. A running job is only flagged: it keeps
-- its slot and its group until its handler has stopped.
create or replace function iii._cancel_each(ids uuid[], even_running boolean) returns uuid[]
language plpgsql as $$
declare
    waiting uuid[];
    running uuid[];
    j record;
begin
    perform iii._free_key_of(keyed) from iii._jobs keyed where id = any (ids) and dedupe_key is not null;
    select coalesce(array_agg(id) filter (where worker is null), '{}'),
           coalesce(array_agg(id) filter (where worker is not null), '{}')
    into waiting, running
    from (select id, worker from iii._jobs
          where id = any (ids)
            and (worker is null or even_running and revoked is distinct from 'cancelled')
          order by id for update) locked;
    if waiting <> '{}' then
        perform iii._end_jobs_unlocked(waiting, 'cancelled');
    end if;
    for j in update iii._jobs set revoked = 'cancelled' where id = any (running) returning id, worker loop
        -- The caller may go on to touch rows that the job has locked, while the job can't end until
        -- the caller commits. So the job's transaction is ended now, and no new one can begin.
        if not pg_try_advisory_xact_lock(iii._key('cancel', j.id::text)) then
            perform iii._terminate(array[iii._key('attempt', j.worker::text || j.id::text)]);
            perform pg_advisory_xact_lock(iii._key('cancel', j.id::text));
        end if;
        perform pg_notify('iii_' || j.worker, '');
    end loop;
    return waiting || running;
end $$;

-- Cancels jobs, and whatever they await at any depth. `cancelled` is those of `ids` that were.
create or replace function iii._cancel_jobs(
    ids uuid[], even_running boolean, out cancelled uuid[], out descendants integer
)
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    left_running uuid[] := '{}';
    children uuid[];
begin
    cancelled := iii._cancel_each(ids, even_running);
    descendants := 0;
    ids := cancelled;
    -- A level at a time, since a child may suspend with children of its own until we have it.
    -- One that is left running keeps its children, or it would wake to their failure and compensate.
    while ids <> '{}' loop
        children := left_running || array(
            select child_id from iii._children where job_id = any (ids) and status is null);
        exit when children = '{}';
        ids := iii._cancel_each(children, even_running);
        descendants := descendants + cardinality(ids);
        left_running := array(select unnest(children) except select unnest(ids));
    end loop;
end $$;

create or replace function iii._cancel(receipt text, even_running text, actor text) returns text
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    job constant uuid := receipt;
    q constant text := (select queue from iii._jobs where id = job);
    done constant record := iii._cancel_jobs(array[job], even_running::boolean);
begin
    if done.cancelled = '{}' then
        return false;
    end if;
    insert into iii._audit (actor, action, queue, job_id, detail)
    values (actor, 'cancel', q, job, jsonb_strip_nulls(jsonb_build_object(
        'running', exists (select from iii._jobs where id = job),
        'descendants', nullif(done.descendants, 0))));
    return true;
end $$;

-- The dead letters that an action on a filter takes. A redrive also takes the children that a job
-- died of, but no job whose parent has gone on past its failure.
create or replace function iii._dead_to_restore(filter jsonb, action text) returns uuid[]
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    matched constant uuid[] := array(select id from iii._matching(filter) where source = 'dead');
    ids uuid[];
    refused uuid;
begin
    if action <> 'redrive' then
        return matched;
    end if;
    -- Locked, since a parent may be making them final just now. See _make_failures_final.
    select coalesce(array_agg(id) filter (where not final), '{}'), (array_agg(id))[1]
    into ids, refused
    from (select id, final from iii.dead_letters where id = any (matched) order by id for update) locked;
    if ids = '{}' and refused is not null and filter ? 'ids' then
        raise exception using errcode = 'II001', message = format(
            'job %s can''t be redriven, since its parent has gone on past its failure; discard it',
            refused);
    end if;
    return ids || iii._awaited_descendants(ids, '{dead}');
end $$;

-- Moves the dead letters that match a filter back among the live jobs, and returns their ids. A
-- `redrive` makes them due now. With no `actor`, the caller writes the audit log.
create or replace function iii._restore_dead(filter jsonb, action text, actor text) returns uuid[]
language plpgsql set plan_cache_mode = force_custom_plan set jit = off as $$
declare
    -- As for any producer, the transaction's id comes before the clock.
    xid constant xid8 := pg_current_xact_id();
    ids uuid[];
begin
    if filter ? 'queue' then
        perform iii._require_queue(filter ->> 'queue');
    end if;
    ids := iii._dead_to_restore(filter, action);
    with taken as (
        delete from iii.dead_letters where id = any (ids) and not (final and action = 'redrive')
        returning *
    ), logged as (
        insert into iii._audit (actor, action, queue, job_id, detail)
        select actor, action, queue, id,
               jsonb_build_object('function_id', function_id, 'last_error', last_error)
        from taken where actor is not null
    ), restored as (
        insert into iii._jobs (
            id, seq, run_at, enqueued_at, started_at, stage, priority, attempt, attempt_base, queue,
            function_id, group_key, max_attempts, parent_id, dedupe_key, payload, metadata,
            progress, last_error, has_steps)
        select id, seq, case action when 'redrive' then clock_timestamp() else run_at end,
               enqueued_at, case when action <> 'redrive' then started_at end,
               case when group_key is null then 'ready' else 'returned' end::iii._stage,
               priority, attempt, attempt, queue, function_id, group_key, max_attempts,
               parent_id, dedupe_key, payload, metadata, progress, last_error,
               (select 1 from iii._steps where job_id = id limit 1) is not null
        from taken order by seq
        returning id)
    select coalesce(array_agg(id), '{}') into ids from restored;
    perform iii._tell_parents(ids, null, null);
    return ids;
end $$;

create or replace function iii._redrive(filter jsonb, actor text) returns text
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    ids constant uuid[] := iii._restore_dead(filter, 'redrive', actor);
    returned record;
begin
    -- A job that died of a timeout waits again, or it could only die again. See _take_signal.
    update iii._steps set finished_at = null
    where job_id = any (ids) and kind = 'wait_for' and error is not null and not final;
    for returned in
        select queue, array_agg(distinct group_key) filter (where group_key is not null) as groups
        from iii._jobs where id = any (ids) group by queue order by queue
    loop
        if returned.groups is not null then
            perform iii._jobs_returned(returned.queue, returned.groups);
        end if;
        perform iii._notify_if_idle(returned.queue);
    end loop;
    return cardinality(ids);
end $$;

-- By way of the live jobs, so that a discarded job ends as any other does.
create or replace function iii._discard(filter jsonb, actor text) returns text
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    ids constant uuid[] := iii._restore_dead(filter, 'discard', actor);
begin
    perform iii._end_jobs_unlocked(ids, 'cancelled');
    return cardinality(ids);
end $$;
