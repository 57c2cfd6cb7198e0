-- Making, changing and reading schedules. ticks.sql fires them.
--
-- A refusal is returned as {"refused": why}, since raising it would abort the caller's transaction.

create or replace function iii._schedule_refusal(schedule text, why text) returns text
language sql stable as $$
    select json_build_object('refused', format('schedule %s %s', to_json(schedule), why))::text
$$;

create or replace function iii._is_declared(fingerprint text) returns boolean
language sql stable as $$
    select exists (select from iii._live_workers where fingerprint = any (schedules))
$$;

-- Creates or replaces a row. Only a new timetable starts counting from now, so saving a schedule
-- again loses no tick. Its pause and its history always stay.
--
-- The client worked out `next_tick` at `since`, by its own clock. If ours may disagree, a worker
-- works it out again.
create or replace function iii._write_schedule(new iii._schedules) returns void
language plpgsql as $$
declare
    moment constant timestamptz := clock_timestamp();
begin
    insert into iii._schedules as s (
        name, cron, timezone, iii_trigger, queue, function_id, payload, metadata, settings, overlap,
        stored, fingerprint, stored_count, created_at, since, next_tick, check_at)
    values (new.name, new.cron, new.timezone, new.iii_trigger, new.queue, new.function_id,
            coalesce(new.payload, 'null'), new.metadata, new.settings, new.overlap,
            new.fingerprint is null, new.fingerprint, new.stored_count, moment, moment, new.next_tick,
            case when moment >= new.since and moment < new.next_tick then new.next_tick else moment end)
    on conflict (name) do update
    set (cron, timezone, iii_trigger, queue, function_id, payload, metadata, settings, overlap,
         stored, fingerprint, error)
      = (new.cron, new.timezone, new.iii_trigger, new.queue, new.function_id, excluded.payload,
         new.metadata, new.settings, new.overlap, excluded.stored, new.fingerprint, null),
        (since, next_tick, check_at) = (
            select case when same then s.since else greatest(s.since, moment) end,
                   case when same then coalesce(s.next_tick, new.next_tick) else new.next_tick end,
                   case when not same then excluded.check_at
                        when s.error is null then s.check_at else moment end
            from (select (s.cron, s.timezone, s.iii_trigger)
                       = (new.cron, new.timezone, new.iii_trigger)) timetable (same))
    where excluded.stored or not s.stored;
end $$;

-- How many schedules are stored, or more. Counting at each `put` would make a bulk load quadratic,
-- so each row notes the number that it made, and only every thousandth is checked.
create or replace function iii._count_stored_schedules() returns integer
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    noted constant integer := (select stored_count from iii._schedules where stored
                               order by created_at desc limit 1);
begin
    if noted % 1000 <> 0 then
        return noted;
    end if;
    return (select count(*) from iii._schedules where stored);
end $$;

-- See Definition in db/schedules.py.
create or replace function iii._put_schedule(definition jsonb) returns text
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    new iii._schedules := jsonb_populate_record(null::iii._schedules, definition);
    old iii._schedules;
    answer jsonb;
begin
    select * into old from iii._schedules where name = new.name;
    if old.fingerprint is not null and iii._is_declared(old.fingerprint) then
        return iii._schedule_refusal(new.name, 'is declared in code; choose another name');
    elsif old.stored is not true then
        new.stored_count := iii._count_stored_schedules() + 1;
        if new.stored_count > 100000 then
            return iii._schedule_refusal(new.name, 'would pass the limit of 100,000 stored schedules');
        end if;
    end if;
    -- An enqueue that is rolled back, so that whatever would refuse each tick refuses the `put`.
    begin
        answer := iii._insert(new.queue, new.function_id, iii._uuid7()::text,
                              coalesce(new.payload, 'null')::text, null, new.metadata::text, new.settings);
        raise sqlstate 'II000';
    exception when sqlstate 'II000' then
        if answer ? 'refused' then
            return answer;
        end if;
    end;
    perform iii._write_schedule(new);
    return null;
end $$;

-- Stores a schedule that is in code. Unless `starting`, it leaves another version that a live worker
-- declares, or two releases would keep undoing each other's. Says whether the row is now ours.
create or replace function iii._declare_schedule(definition jsonb, starting boolean) returns text
language plpgsql set lock_timeout = '1s' as $$
declare
    new constant iii._schedules := jsonb_populate_record(null::iii._schedules, definition);
    old iii._schedules;
begin
    select * into old from iii._schedules where name = new.name;
    if old.stored then
        return iii._schedule_refusal(new.name, 'is declared in code, but a stored schedule has that '
                                     'name and runs instead; rename one, or delete the stored one');
    elsif not starting and (old.fingerprint = new.fingerprint or iii._is_declared(old.fingerprint)) then
        return false;
    end if;
    perform iii._write_schedule(new);
    return true;
end $$;

create or replace function iii._audit_schedule(s iii._schedules, action text, actor text, job uuid)
returns void
language sql as $$
    insert into iii._audit (actor, action, queue, job_id, detail)
    values (actor, action, s.queue, job, jsonb_build_object('schedule', s.name))
$$;

-- Ticks that passed during a pause don't fire. `following` is the client's idea of the next one.
create or replace function iii._pause_schedule(
    schedule text, pause boolean, following timestamptz, actor text
) returns text
language plpgsql as $$
declare
    s iii._schedules;
begin
    update iii._schedules
    set paused = pause, since = greatest(since, clock_timestamp()), next_tick = following,
        check_at = clock_timestamp()
    where name = schedule and paused <> pause returning * into s;
    if found then
        perform iii._audit_schedule(
            s, case when pause then 'pause_schedule' else 'resume_schedule' end, actor, null);
        return true;
    elsif not exists (select from iii._schedules where name = schedule) then
        return iii._schedule_refusal(schedule, 'does not exist');
    end if;
    return false;
end $$;

create or replace function iii._run_schedule(schedule text, actor text) returns text
language plpgsql as $$
declare
    s iii._schedules;
    moment constant timestamptz := clock_timestamp();
    answer jsonb;
begin
    select * into s from iii._schedules where name = schedule for update;
    if not found then
        return iii._schedule_refusal(schedule, 'does not exist');
    elsif s.payload is null then
        return iii._schedule_refusal(schedule, 'has no payload until a worker of this release declares it');
    elsif iii._would_overlap(s) then
        return iii._schedule_refusal(schedule, format(
            'has overlap=False, and its job %s has not ended; wait for that, or cancel it', s.last_job));
    end if;
    answer := iii._enqueue_tick(s, moment, null);
    if answer ? 'job' then
        update iii._schedules set last_tick = moment, last_job = (answer ->> 'job')::uuid
        where name = schedule;
        perform iii._audit_schedule(s, 'run_schedule', actor, (answer ->> 'job')::uuid);
    end if;
    return answer || jsonb_build_object('function_id', s.function_id);
end $$;

-- `retired` says that a schedule which was in code is there no more.
create or replace function iii._delete_schedule(schedule text, retired boolean, actor text) returns text
language plpgsql as $$
declare
    s iii._schedules;
begin
    select * into s from iii._schedules where name = schedule for update;
    if not found then
        return false;
    elsif iii._is_declared(s.fingerprint) then
        return iii._schedule_refusal(schedule, 'is declared in a live worker''s code; pause it, or '
                                     'remove it there');
    elsif not s.stored and not retired then
        return iii._schedule_refusal(schedule, 'was declared in code; pause it or, if it has been '
                                     'removed there, run `iii-pg schedules delete --retired`');
    end if;
    delete from iii._schedules where name = schedule;
    perform iii._audit_schedule(s, 'delete_schedule', actor, null);
    return true;
end $$;

-- The schedules that match every key of a filter, by name. See Filter in db/schedules.py. The
-- payload is JSON text, cut to `width` if that is given.
create or replace function iii._list_schedules(filter jsonb, n integer, width integer) returns text
language plpgsql stable set plan_cache_mode = force_custom_plan set jit = off as $$
begin
    return (
        select coalesce(json_agg(r order by name), '[]') from (
            select name, cron, timezone, queue, function_id,
                   left(payload::text, coalesce(width, 2147483647)) as payload, paused, last_tick,
                   last_job, next_tick, overlap, stored, active, skipped_ticks, last_skipped_tick,
                   error, iii_trigger,
                   (select status from iii.job_status where id = last_job limit 1) as last_status
            from iii.schedules
            where (not filter ? 'name' or name = filter ->> 'name')
              and (not filter ? 'after' or name > filter ->> 'after')
              and (not filter ? 'prefix' or name >= filter ->> 'prefix'
                                            and starts_with(name, filter ->> 'prefix'))
              and (not filter ? 'troubled' or active and not paused and (
                   error is not null or next_tick < statement_timestamp() - interval '1 minute'))
            order by name limit n) r);
end $$;
