-- Groups on standard queues, and limits for each group. db/sql/groups.sql explains how they work.

alter table iii.queues
    add group_concurrency integer check (group_concurrency > 0),
    add group_rate_limit text check (group_rate_limit ~ '^[1-9][0-9]*/(s|min|h)$');

alter table iii._jobs
    -- Whether it starts in its group's turn, on a standard queue. It is `parked` until then.
    add takes_turns boolean not null default false,
    -- On a FIFO head: where the search for the next one may begin. See iii._advance.
    drop group_floor,
    add group_floor jsonb;
update iii._jobs set group_floor = '0' where stage = 'ready' and group_key is not null;
create index _jobs_turns on iii._jobs (queue, group_key, function_id, priority desc, run_at, seq)
where takes_turns and stage = 'parked';

alter table iii._group_checks
    add job_ended boolean not null default false,  -- otherwise one was added, or is due at a new time
    add group_floor jsonb;                         -- that job's, if it was a FIFO head
create index _group_checks_groups on iii._group_checks (queue, group_key, job_ended);

-- One row for each group that has parked jobs on a standard queue, or whose FIFO head waits for the
-- group's rate limit. Written only under the queue's lock, and rebuilt from the jobs at any check.
create table iii._groups (
    -- In the key so that a search meets the live version first, while vacuum is held back.
    changed_at timestamptz not null,
    turn_at timestamptz,             -- when it joined the line for free slots; null if not in it
    wake_at timestamptz,             -- when a delayed job or the end of a limit makes this row stale
    planned_at timestamptz,          -- when it was last rebuilt
    after_run_at timestamptz,        -- its next turn takes the jobs after this one
    after_seq bigint,
    place integer not null default 1,  -- its order among the groups with the same `turn_at`
    priority integer not null default 0,
    turns integer not null default 0,  -- since `planned_at`
    queue text collate "C" not null,
    group_key text collate "C" not null,
    limited_by text collate "C",     -- the value of the setting that keeps it out of the line
    functions text[] collate "C",    -- those of its due jobs
    started uuid[],                  -- under group_concurrency: its jobs that may still be running
    primary key (queue, group_key, changed_at)
) with (autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_threshold = 10000,
        autovacuum_vacuum_cost_delay = 1, vacuum_truncate = false);
create index _groups_line on iii._groups (queue, priority, turn_at, place)
where turn_at is not null and place > 0;
create index _groups_arrivals on iii._groups (queue, turn_at) where turn_at is not null and priority <> 0;
create index _groups_wake on iii._groups (queue, wake_at) where wake_at is not null;
create index _groups_limited on iii._groups (queue, limited_by) where limited_by is not null;

-- The starts under a group_rate_limit: `total` counts the group's, up to and including this row's.
create table iii._group_starts (
    at timestamptz not null,
    total bigint not null,
    started integer not null,
    queue text collate "C" not null,
    group_key text collate "C" not null,
    primary key (queue, group_key, at, total)
);
create index _group_starts_age on iii._group_starts (queue, at);

-- Snooze(whole_group=True). A row for each snooze, so that recording one waits for nobody.
create table iii._group_snoozes (
    until timestamptz not null,
    job_id uuid not null,
    queue text collate "C" not null,
    group_key text collate "C" not null,
    primary key (queue, group_key, until, job_id)
);
create index _group_snoozes_age on iii._group_snoozes (queue, until);
