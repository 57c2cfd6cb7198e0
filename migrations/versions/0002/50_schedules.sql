-- A schedule's row now holds its whole job and its next tick, so that any worker can fire it.

-- `since`: every tick up to here has fired, was skipped, or came before the schedule did.
alter table iii._schedules rename last_tick to since;
alter table iii._schedules
    add stored boolean not null default false,       -- made by `put`, not declared in code
    add fingerprint text collate "C",                -- of a declaration; its workers list it too
    add iii_trigger boolean not null default false,  -- it has iii's weekdays, and iii's payload
    add payload jsonb,
    add metadata jsonb,
    add settings text,                               -- as iii._insert takes them
    add overlap boolean not null default true,
    add paused boolean not null default false,
    add next_tick timestamptz,
    add check_at timestamptz,                        -- when a worker must next look at it
    add last_tick timestamptz,
    add skipped_ticks bigint not null default 0,
    add last_skipped_tick timestamptz,
    add error text,
    add created_at timestamptz not null default now(),
    add stored_count integer;                        -- see iii._count_stored_schedules

-- Release 0.1 also wrote the time of a declaration as the last tick. Only a real one is a whole second.
update iii._schedules
set last_tick = case when last_job is not null and since = date_trunc('second', since) then since end,
    iii_trigger = name = function_id || ' ' || cron,
    check_at = now();

create index _schedules_due on iii._schedules (check_at) where not paused;
create index _schedules_declared on iii._schedules (fingerprint) where fingerprint is not null;
create index _schedules_newest on iii._schedules (created_at) where stored;
