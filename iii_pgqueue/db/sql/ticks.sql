-- Firing schedules. A worker takes the rows that are due, works out their ticks, and reports those.
-- Neither step waits for a row: one that an open transaction has changed is left for later.

-- Takes up to `n` due schedules, of those that are stored or that this worker has `declared`. Other
-- workers leave them alone for five seconds, which only saves work: `since` makes a tick fire once.
create or replace function iii._take_schedules(declared text[], n integer) returns text
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set jit = off as $$
declare
    moment constant timestamptz := clock_timestamp();
    due json;
begin
    with taken as (
        update iii._schedules set check_at = moment + interval '5 seconds'
        where name = any (array(
            select name from iii._schedules
            where not paused and check_at <= moment and (stored or fingerprint = any (declared))
            order by check_at limit n for update skip locked))
        returning name, cron, timezone, iii_trigger, stored, since)
    select json_agg(taken) into due from taken;
    return json_build_object(
        'now', moment, 'due', coalesce(due, '[]'),
        'next', (select min(check_at) from iii._schedules where not paused and check_at > moment),
        'missing', array(select unnest(declared) except
                         select fingerprint from iii._schedules where fingerprint = any (declared)));
end $$;

create or replace function iii._would_overlap(s iii._schedules) returns boolean
language plpgsql stable as $$
begin
    if s.overlap then
        return false;
    end if;
    return exists (select from iii._jobs where id = s.last_job);
end $$;

-- Returns {"job": id}, or the enqueue's refusal. `metadata` replaces the schedule's own.
create or replace function iii._enqueue_tick(s iii._schedules, tick timestamptz, metadata jsonb)
returns jsonb
language plpgsql set timezone = 'UTC' as $$
declare
    id constant uuid := iii._uuid7();
    answer jsonb;
begin
    if s.iii_trigger then
        s.payload := jsonb_build_object('trigger', 'cron', 'job_id', s.name, 'scheduled_time', tick,
                                        'actual_time', clock_timestamp());
    end if;
    metadata := coalesce(metadata, s.metadata, '{}') || jsonb_build_object('schedule', s.name, 'tick', tick);
    answer := iii._insert(s.queue, s.function_id, id::text, s.payload::text, null, metadata::text,
                          s.settings);
    return case when answer ? 'refused' then answer
                else jsonb_build_object('job', coalesce(answer ->> 'existing', id::text)) end;
end $$;

-- Acts on what a worker worked out at `moment`. See Plan in db/schedules.py. A schedule that can't
-- fire keeps its tick, and is tried again after as long as it is late, from 1 s to 1 minute.
-- Returns {"skipped": {name: the job in the way}, "failed": {name: why}}.
create or replace function iii._fire_schedules(moment timestamptz, plans jsonb) returns text
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set jit = off set lock_timeout = '200ms' as $$
declare
    plan record;
    s iii._schedules;
    answer jsonb;
    skipped jsonb := '{}';
    failed jsonb := '{}';
begin
    for plan in select * from jsonb_to_recordset(plans) p (
        name text, since timestamptz, tick timestamptz, following timestamptz, metadata jsonb, error text
    ) loop
        select * into s from iii._schedules where name = plan.name for update skip locked;
        -- It was fired, paused, deleted or given another timetable since it was taken.
        continue when not found or s.paused or s.since <> plan.since;
        if plan.error is null and plan.tick is not null then
            if iii._would_overlap(s) then
                s.skipped_ticks := s.skipped_ticks + 1;
                s.last_skipped_tick := plan.tick;
                skipped := skipped || jsonb_build_object(s.name, s.last_job);
            else
                answer := iii._enqueue_tick(s, plan.tick, plan.metadata);
                plan.error := answer ->> 'refused';
                s.last_tick := plan.tick;
                s.last_job := answer ->> 'job';
            end if;
        end if;
        if plan.error is null then
            update iii._schedules
            set since = greatest(since, moment), next_tick = plan.following, check_at = plan.following,
                last_tick = s.last_tick, last_job = s.last_job, skipped_ticks = s.skipped_ticks,
                last_skipped_tick = s.last_skipped_tick, error = null
            where name = s.name;
        else
            update iii._schedules
            set error = plan.error, check_at = moment + least(
                greatest(moment - next_tick, interval '1 second'), interval '1 minute')
            where name = s.name;
            failed := failed || jsonb_build_object(s.name, plan.error);
        end if;
    end loop;
    return json_build_object('skipped', skipped, 'failed', failed);
end $$;
