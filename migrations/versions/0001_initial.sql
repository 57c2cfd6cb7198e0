-- Tables, types and indexes. Functions and views are in iii_pgqueue/store/sql.
-- A name that starts with an underscore is private. There are no foreign keys: checking one
-- takes a row lock, and a producer must never wait for another transaction.

create table iii.queues (
    name text collate "C" primary key,
    type text not null default 'standard' check (type in ('standard', 'fifo')),
    message_group_field text,
    concurrency integer not null default 10 check (concurrency > 0),
    max_retries integer not null default 3 check (max_retries >= 0),
    backoff_ms bigint not null default 1000 check (backoff_ms >= 0),
    backoff_multiplier double precision not null default 2 check (backoff_multiplier > 0),
    max_backoff_ms bigint not null default 3600000 check (max_backoff_ms >= 0),
    timeout_ms bigint default 1800000 check (timeout_ms > 0),
    poll_interval_ms bigint not null default 1000 check (poll_interval_ms > 0),
    on_dead_letter text not null default 'continue' check (on_dead_letter in ('continue', 'hold')),
    dead_letter_function text,
    rate_limit text check (rate_limit ~ '^[1-9][0-9]*/(s|min|h)$'),
    keep_completed_days integer default 30 check (keep_completed_days >= 0),
    priority_field text,
    max_priority integer,
    paused boolean not null default false,
    snoozed_until timestamptz
);
insert into iii.queues (name) values ('default');

-- A FIFO job is born `parked`, or is `returned` by a redrive. The one `ready` job of a group is
-- its head, and stays so through retries, snoozes and crashes. Other jobs are always `ready`.
create type iii._stage as enum ('parked', 'returned', 'ready');

-- CACHE 1, because these numbers are the order of a group.
create sequence iii._job_seq as bigint cache 1;

-- Live jobs only. A claim changes no indexed column and finds room on its page, so it is a HOT
-- update. That is why `worker` has no index.
create table iii._jobs (
    id uuid primary key,
    seq bigint not null default nextval('iii._job_seq'),
    run_at timestamptz not null,
    enqueued_at timestamptz not null,
    started_at timestamptz,
    worker bigint,                            -- the claim, and the token that fences it
    stage iii._stage not null,
    priority integer not null,
    attempt integer not null default 0,
    attempt_base integer not null default 0,  -- attempts made before the last redrive
    crashes smallint not null default 0,      -- processes that died holding it; from 2, a suspect
    lapses smallint not null default 0,       -- runs in a row that lost their connection
    queue text collate "C" not null,
    function_id text collate "C" not null,
    group_key text collate "C",
    group_floor bigint,                       -- on a head: no parked job of its group is below it
    max_attempts integer,                     -- overrides the queue's max_retries
    parent_id uuid,
    revoked text,                             -- the outcome that a running attempt must end with
    dedupe_key text collate "C",
    payload jsonb not null,
    metadata jsonb,
    progress jsonb,
    last_error text
) with (
    fillfactor = 45,
    autovacuum_vacuum_scale_factor = 0.05,
    autovacuum_vacuum_threshold = 10000,
    autovacuum_vacuum_cost_delay = 1,
    vacuum_truncate = false                   -- truncation would lock producers out
);

-- `stage = 'ready'` and `stage > 'returned'` are the same rows. The planner can't prove it, so
-- the spelling that a query uses decides its index, whatever the statistics say.
create index _jobs_ready on iii._jobs (queue, priority, run_at, seq) where stage = 'ready';
create index _jobs_arrivals on iii._jobs (queue, run_at) where stage > 'returned' and priority <> 0;
create index _jobs_groups on iii._jobs (queue, group_key, stage, seq) where group_key is not null;
create index _jobs_suspects on iii._jobs (queue, run_at) where crashes >= 2;

-- "This group may need a head." Not unique, since that would make producers wait.
create table iii._knocks (
    at timestamptz not null default clock_timestamp(),
    queue text collate "C" not null,
    group_key text collate "C" not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000,
        vacuum_truncate = false);
create index _knocks_order on iii._knocks (queue, at);

-- Completed and cancelled jobs. A completed row is also the record of its last attempt.
create table iii._finished (
    id uuid primary key,
    run_at timestamptz not null,
    enqueued_at timestamptz not null,
    started_at timestamptz,
    finished_at timestamptz not null,
    priority integer not null,
    attempt integer not null,
    queue text collate "C" not null,
    function_id text collate "C" not null,
    status text collate "C" not null,
    worker text,
    group_key text collate "C",
    dedupe_key text collate "C",
    parent_id uuid,
    payload jsonb not null,
    result jsonb,
    metadata jsonb,
    progress jsonb,
    last_error text
);
create index _finished_order on iii._finished (queue, finished_at);
create index _finished_children on iii._finished (parent_id) where parent_id is not null;

-- Every attempt that did not complete.
create table iii._failures (
    job_id uuid not null,
    started_at timestamptz not null,
    finished_at timestamptz not null,
    attempt integer not null,
    outcome text not null,
    worker text,
    error text,
    primary key (job_id, attempt)
);

create table iii.dead_letters (
    id uuid primary key,
    queue text collate "C" not null,
    function_id text collate "C" not null,
    payload jsonb not null,
    attempt integer not null,
    last_error text,
    failed_at timestamptz not null,
    holds_group boolean not null default false,
    group_key text collate "C",
    dedupe_key text collate "C",
    priority integer not null,
    max_attempts integer,
    seq bigint not null,
    run_at timestamptz not null,
    enqueued_at timestamptz not null,
    started_at timestamptz,
    parent_id uuid,
    metadata jsonb,
    progress jsonb
);
create index _dead_letters_order on iii.dead_letters (queue, failed_at);
create index _dead_letters_holds on iii.dead_letters (queue, group_key) where holds_group;

create table iii.state (
    scope text collate "C" not null,
    key text collate "C" not null,
    value jsonb not null,
    updated_at timestamptz not null default clock_timestamp(),
    job_id uuid,
    primary key (scope, key)
) with (fillfactor = 80);

-- With no expiry, the key is held until its job starts.
create table iii._dedupe (
    queue text collate "C" not null,
    key text collate "C" not null,
    job_id uuid not null,
    expires_at timestamptz,
    primary key (queue, key)
);
create index _dedupe_expiry on iii._dedupe (expires_at) where expires_at is not null;

-- Jobs with such a key that have yet to start. A duplicate locks the row until it commits. It is
-- apart from the key so that a worker can free the key, and so admit no more duplicates, meanwhile.
create table iii._unstarted (job_id uuid primary key);

-- What `job.once` stored.
create table iii._steps (
    job_id uuid not null,
    name text collate "C" not null,
    value jsonb not null,
    finished_at timestamptz not null default clock_timestamp(),
    primary key (job_id, name)
);

-- Who holds a queue's slots; written under the queue's lock. Each change is a new row and is read
-- newest first, because a row updated in place gets slow to find while vacuum is held back.
create table iii._ledger (
    queue text collate "C" not null,
    n bigint not null,
    rewinds bigint not null,  -- rises when jobs are put back behind the workers' cursors
    holders jsonb not null,   -- {worker: [slots held, waiting for more since]}
    primary key (queue, n)
);

-- The starts of rate-limited queues: `total` counts all of them up to and including this row's.
create table iii._starts (
    queue text collate "C" not null,
    at timestamptz not null,
    started integer not null,
    total bigint not null,
    primary key (queue, at, total)
);

create table iii._workers (
    id bigint primary key,
    epoch integer not null default 0,  -- rises on reconnection, which voids calls still in flight
    keeper bigint not null,            -- whoever sends this process's heartbeats
    name text not null,
    host text not null,
    pid integer not null,
    queues text[] not null,
    functions text[] collate "C" not null,
    schedules text[] not null,
    server timestamptz not null default pg_postmaster_start_time(),  -- the one it last joined
    started_at timestamptz not null default clock_timestamp()
);

-- Apart from _workers, which every exchange reads and which so stays free of dead versions.
create table iii._heartbeats (
    worker bigint primary key,
    seen_at timestamptz not null default clock_timestamp()
);

create table iii._schedules (
    name text collate "C" primary key,
    cron text not null,
    timezone text not null,
    queue text not null,
    function_id text not null,
    last_tick timestamptz not null,  -- or when it was declared, until it has fired
    last_job uuid
);

create table iii._audit (
    id bigint generated always as identity primary key,
    at timestamptz not null default clock_timestamp(),
    actor text not null,
    role text not null default session_user,
    action text not null,
    queue text collate "C",
    job_id uuid,
    detail jsonb not null default '{}'
);
create index _audit_jobs on iii._audit (job_id) where job_id is not null;

-- lz4 packs a large payload several times faster than the default, but is a build option.
do $$
begin
    alter table iii._jobs alter payload set compression lz4;
    alter table iii._finished alter payload set compression lz4, alter result set compression lz4;
    alter table iii.state alter value set compression lz4;
exception when feature_not_supported then
    null;
end $$;
