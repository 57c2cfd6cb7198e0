-- Cron schedules. Workers work out the ticks; the row makes each one fire once.

-- A new or changed schedule counts from now. Returns [now, last tick] in microseconds.
create or replace function iii._declare_schedule(
    schedule text, expression text, zone text, q text, fn text
) returns text
language sql as $$
    select iii._require_queue(q);
    insert into iii._schedules as s values (schedule, expression, zone, q, fn, clock_timestamp())
    on conflict (name) do update
    set cron = expression, timezone = zone, queue = q, function_id = fn,
        last_tick = case when (s.cron, s.timezone) = (expression, zone) then s.last_tick
                         else clock_timestamp() end
    returning json_build_array(iii._micros(clock_timestamp()), iii._micros(last_tick))::text
$$;

-- Enqueues the job unless this tick has fired or, by the database's clock, is still to come.
create or replace function iii._fire_tick(schedule text, tick bigint, job uuid, effects jsonb)
returns text
language plpgsql set lock_timeout = '2s' as $$
begin
    update iii._schedules set last_tick = iii._moment(tick), last_job = job
    where name = schedule and last_tick < iii._moment(tick)
      and iii._moment(tick) <= clock_timestamp();
    if found then
        perform iii._apply_effects(effects);
    end if;
    return (select json_build_array(iii._micros(clock_timestamp()), iii._micros(last_tick))
            from iii._schedules where name = schedule);
end $$;
