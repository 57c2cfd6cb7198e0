-- What holds a whole group back for a time, on either type of queue: its rate limit, or a snooze.

-- How many jobs a group's rate limit lets start now, and when its oldest start leaves the window.
create or replace function iii._group_allowance(
    config iii.queues, g text, moment timestamptz, out allowed bigint, out frees_at timestamptz
)
language plpgsql stable as $$
declare
    span constant interval := iii._rate_span(config.group_rate_limit);
    recent bigint;
begin
    select at + span, started - total + (
        select total from iii._group_starts where queue = config.name and group_key = g
        order by at desc, total desc limit 1)
    into frees_at, recent from iii._group_starts
    where queue = config.name and group_key = g and at > moment - span order by at, total limit 1;
    allowed := greatest(split_part(config.group_rate_limit, '/', 1)::bigint - coalesce(recent, 0), 0);
end $$;

create or replace function iii._group_snoozed_until(q text, g text, moment timestamptz)
returns timestamptz
language plpgsql stable as $$
begin
    return (select nullif(greatest(until, moment), moment) from iii._group_snoozes
            where queue = q and group_key = g order by until desc limit 1);
end $$;

-- Until when a group may start nothing, or null. `limited_by` is the rate limit, if that is why.
create or replace function iii._group_held_until(
    config iii.queues, g text, moment timestamptz, out until timestamptz, out limited_by text
)
language plpgsql stable as $$
declare
    rate record;
begin
    until := iii._group_snoozed_until(config.name, g, moment);
    if until is null and config.group_rate_limit is not null then
        rate := iii._group_allowance(config, g, moment);
        if rate.allowed = 0 then
            until := rate.frees_at;
            limited_by := config.group_rate_limit;
        end if;
    end if;
end $$;

-- Of these locked jobs, each of a group of its own, puts off those whose groups are held. Returns
-- the rest. It is for FIFO heads and suspects, which are claimed without a turn.
create or replace function iii._put_off_held(config iii.queues, row_ids tid[], moment timestamptz)
returns tid[]
language plpgsql as $$
declare
    j record;
begin
    for j in select ctid as row_id, group_key, held.*
             from iii._jobs, iii._group_held_until(config, group_key, moment) held
             where ctid = any (row_ids) and held.until is not null loop
        update iii._jobs set run_at = j.until, due_at = coalesce(due_at, run_at) where ctid = j.row_id;
        row_ids := array_remove(row_ids, j.row_id);
        if config.type = 'fifo' and j.limited_by is not null then
            -- So that the head can be found if the limit changes.
            with old as (delete from iii._groups where queue = config.name and group_key = j.group_key)
            insert into iii._groups (changed_at, wake_at, queue, group_key, limited_by)
            values (clock_timestamp(), j.until, config.name, j.group_key, j.limited_by);
        end if;
    end loop;
    return row_ids;
end $$;

create or replace function iii._count_group_starts(q text, row_ids tid[], moment timestamptz)
returns void
language plpgsql as $$
begin
    insert into iii._group_starts (at, total, started, queue, group_key)
    select moment, jobs + coalesce((select total from iii._group_starts where queue = q and group_key = g
                                    order by at desc, total desc limit 1), 0), jobs, q, g
    from (select group_key, count(*) from iii._jobs where ctid = any (row_ids) group by 1) s (g, jobs)
    where g is not null;
end $$;
