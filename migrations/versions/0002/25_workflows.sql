-- Steps that wait, the children and signals that they wait for, and the checks that end a wait.

-- A suspended job is a row with no worker and a future `run_at`, so it costs claims nothing.
alter table iii._jobs
    add has_steps boolean not null default false,
    add suspended_at timestamptz,
    add wait_step text collate "C",  -- the wait that it was last suspended in
    add wait_occurrence integer;
update iii._jobs set has_steps = true where id in (select job_id from iii._steps);

alter table iii._steps
    alter value drop not null,
    alter finished_at drop not null,                   -- null while it waits
    add occurrence integer not null default 1,         -- `sleep` and `wait_for` may repeat a name
    add kind text not null default 'once',             -- or call, gather, sleep, wait_for
    add started_at timestamptz,                        -- of a wait
    add deadline timestamptz,
    add error jsonb,                                   -- what it raised
    add final boolean not null default false,          -- the handler has gone on past its failure
    add suspensions integer not null default 0,
    add total integer,                                 -- its children, and how they have ended
    add completed integer,
    add dead integer,
    add cancelled integer,
    drop constraint _steps_pkey,
    add primary key (job_id, name, occurrence);

-- The children of `call` and `gather`. The result is copied here, so that it outlives the child.
create table iii._children (
    child_id uuid primary key,
    job_id uuid not null,
    position integer not null,
    final boolean not null default false,
    step text collate "C" not null,
    job_queue text collate "C" not null,
    function_id text collate "C" not null,
    status text collate "C",  -- null until it ends
    result jsonb,
    error text
) with (fillfactor = 70);
create index _children_order on iii._children (job_id, step, position);

create table iii._signals (
    job_id uuid not null,
    id uuid not null,
    sent_at timestamptz not null default clock_timestamp(),
    taken boolean not null default false,  -- it is kept only for its dedupe key
    name text collate "C" not null,
    dedupe_key text collate "C",
    data jsonb,
    primary key (job_id, id)
);
create index _signals_waiting on iii._signals (job_id, name, sent_at) where not taken;
create unique index _signals_keys on iii._signals (job_id, name, dedupe_key)
    where dedupe_key is not null;

-- "This job's wait may be over." With a step, it also counts children that have ended or come back.
-- These are appended, since children that all updated one row would wait for each other.
create table iii._wait_checks (
    at timestamptz not null default clock_timestamp(),
    job_id uuid not null,
    completed integer not null default 0,
    dead integer not null default 0,
    cancelled integer not null default 0,
    queue text collate "C" not null,
    step text collate "C"
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000,
        vacuum_truncate = false);
alter table iii._wait_checks replica identity full;
create index _wait_checks_order on iii._wait_checks (queue, at);
