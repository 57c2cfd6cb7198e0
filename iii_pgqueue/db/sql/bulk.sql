-- Cancelling by a filter, and deleting a queue. Each is in the audit log, in the same commit.

create or replace function iii._to_cancel(filter jsonb, even_running boolean) returns uuid[]
language plpgsql stable set plan_cache_mode = force_custom_plan set jit = off as $$
begin
    if filter ? 'queue' then
        perform iii._require_queue(filter ->> 'queue');
    end if;
    return array(select id from iii._matching(filter)
                 where source = 'live' and (even_running or status <> 'running'));
end $$;

-- [how many jobs _cancel_matching would take, the time].
create or replace function iii._count_to_cancel(filter jsonb, even_running boolean) returns text
language plpgsql stable as $$
begin
    return json_build_array(cardinality(iii._to_cancel(filter, even_running)), statement_timestamp());
end $$;

-- Cancels the jobs that match, and whatever they await. Returns how many of the former.
create or replace function iii._cancel_matching(filter jsonb, even_running boolean, actor text)
returns text
language plpgsql set plan_cache_mode = force_custom_plan set jit = off as $$
declare
    done constant record := iii._cancel_jobs(iii._to_cancel(filter, even_running), even_running);
    ids constant uuid[] := done.cancelled;
begin
    -- The filter is left out, since it may hold a value that is later erased.
    insert into iii._audit (actor, action, queue, job_id, detail)
    select actor, 'cancel', queue, id, jsonb_build_object('running', source = 'live')
    from iii._all_jobs where id = any (ids);
    return cardinality(ids);
end $$;

create or replace function iii._delete_queue(q text, actor text) returns void
language plpgsql as $$
declare
    -- It doesn't wait, since new producers would queue up behind it.
    locked constant boolean := pg_try_advisory_xact_lock(iii._key('producers', q));
    obstacles text;
begin
    if not exists (select from iii.queues where name = q) then
        raise exception using errcode = 'II005', message = format('there is no queue %s', to_json(q));
    end if;
    select string_agg(format(words, n), '; ') into obstacles from (values
        ((q = 'default')::integer::bigint, 'every database has it'),
        ((select count(*) from iii._jobs where queue = q),
         'it has unfinished jobs (%s): let them finish, or use `iii-pg jobs cancel`'),
        ((select count(*) from iii.dead_letters where queue = q),
         'it has dead letters (%s): redrive or discard them'),
        ((select count(*) from iii.schedules where queue = q),
         'it has schedules (%s): see `iii-pg schedules list`'),
        ((select count(*) from iii.subscriptions where queue = q),
         'it has subscriptions (%s): see `iii-pg topics list`'),
        ((not locked)::integer, 'an open transaction has enqueued jobs on it')
    ) o (n, words) where n > 0;
    if obstacles is not null then
        raise exception using errcode = 'II001',
            message = format('queue %s can''t be deleted: %s', to_json(q), obstacles);
    end if;

    with gone as (delete from iii.queues where name = q returning name, keep_completed_days)
    insert into iii._deleted_queues select * from gone
    on conflict (name) do update set keep_completed_days = excluded.keep_completed_days;
    perform pg_advisory_xact_lock(iii._key('queue', q));
    delete from iii._group_checks where queue = q;
    delete from iii._wait_checks where queue = q;
    delete from iii._groups where queue = q;
    delete from iii._group_starts where queue = q;
    delete from iii._group_snoozes where queue = q;
    delete from iii._starts where queue = q;
    delete from iii._slot_holders where queue = q;
    delete from iii._dedupe where queue = q;
    insert into iii._audit (actor, action, queue) values (actor, 'delete', q);
    perform pg_notify('iii', '');
end $$;
