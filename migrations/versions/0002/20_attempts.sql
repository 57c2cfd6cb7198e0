-- What is known of each run of a job.

-- When a job was due, if `run_at` has since been moved to give it its turn. Otherwise null.
alter table iii._jobs add due_at timestamptz;
alter table iii._finished add due_at timestamptz;

-- So that failures can be counted without their jobs. They are null in rows from release 0.1.
alter table iii._failures
    add queue text collate "C",
    add function_id text collate "C",
    add due_at timestamptz,
    add died boolean;

-- Every run that spent no attempt and has to be repeated.
create table iii._reruns (
    job_id uuid not null,
    started_at timestamptz not null,
    finished_at timestamptz not null default clock_timestamp(),
    attempt integer not null,
    cause text not null,
    worker text,
    detail text,
    primary key (job_id, started_at)
);

-- {function: its retry options}. They are here so that they hold when the worker has died.
alter table iii._workers add retry_options jsonb not null default '{}';

-- Always empty. See iii._transaction_effects.
create unlogged table iii._command_probe ();
alter table iii._command_probe replica identity full;
