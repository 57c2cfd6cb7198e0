-- What operators do. Each action is in the audit log, in the same commit.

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
        perform iii._free_key_of(j);
    end if;
    select * into j from iii._jobs
    where id = job and (worker is null or running and revoked is distinct from 'cancelled')
    for update;
    if not found then
        return false;
    elsif j.worker is null then
        perform iii._end_jobs_unlocked(array[job], 'cancelled');
    else
        update iii._jobs set revoked = 'cancelled' where id = job;
        perform pg_notify('iii_' || j.worker, '');
    end if;
    insert into iii._audit (actor, action, queue, job_id, detail)
    values (actor, 'cancel', j.queue, job, jsonb_build_object('running', j.worker is not null));
    return true;
end $$;

-- Moves the dead letters that match a filter back among the live jobs, and returns their ids. A
-- `redrive` makes them due now.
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
    with taken as (
        delete from iii.dead_letters
        where id = any (array(select id from iii._matching(filter) where source = 'dead'))
        returning *
    ), logged as (
        insert into iii._audit (actor, action, queue, job_id, detail)
        select actor, action, queue, id,
               jsonb_build_object('function_id', function_id, 'last_error', last_error)
        from taken
    ), restored as (
        insert into iii._jobs (
            id, seq, run_at, enqueued_at, started_at, stage, priority, attempt, attempt_base, queue,
            function_id, group_key, max_attempts, parent_id, dedupe_key, payload, metadata,
            progress, last_error)
        select id, seq, case action when 'redrive' then clock_timestamp() else run_at end,
               enqueued_at, case when action <> 'redrive' then started_at end,
               case when group_key is null then 'ready' else 'returned' end::iii._stage,
               priority, attempt, attempt, queue, function_id, group_key, max_attempts,
               parent_id, dedupe_key, payload, metadata, progress, last_error
        from taken order by seq
        returning id)
    select coalesce(array_agg(id), '{}') into ids from restored;
    return ids;
end $$;

create or replace function iii._redrive(filter jsonb, actor text) returns text
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    ids constant uuid[] := iii._restore_dead(filter, 'redrive', actor);
    returned record;
begin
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
