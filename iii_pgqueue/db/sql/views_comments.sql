-- What `\d+` and a reporting tool show.

-- With no column `name`, it is the relation's. Only a comment that differs is written, since
-- COMMENT waits for a running vacuum.
create or replace function iii._comment(relation text, name text, words text) returns void
language plpgsql as $$
declare
    rel constant regclass := 'iii.' || relation;
begin
    if name = '' and words is distinct from obj_description(rel, 'pg_class') then
        execute format('comment on %s %s is %L', (select case relkind when 'v' then 'view'
                       else 'table' end from pg_class where oid = rel), rel, words);
    elsif name <> '' and words is distinct from col_description(
        rel, (select attnum from pg_attribute where attrelid = rel and attname = name)
    ) then
        execute format('comment on column %s.%I is %L', rel, name, words);
    end if;
end $$;

do $$
declare
    c record;
begin
    for c in select * from (values
        ('job_status', '', 'Every job, in any state. A lookup by id is indexed.'),
        ('job_status', 'id', 'The receipt: a version 7 UUID, the same on every attempt.'),
        ('job_status', 'queue', 'The queue that it was sent to.'),
        ('job_status', 'function_id', 'The function that handles it.'),
        ('job_status', 'status', 'scheduled, queued, running, retrying, suspended, completed, cancelled or dead.'),
        ('job_status', 'payload', 'What the handler is given.'),
        ('job_status', 'result', 'What the handler returned, once completed.'),
        ('job_status', 'metadata', 'What the producer and its hooks attached.'),
        ('job_status', 'group_key', 'Its group; null if neither its queue nor its producer gave it one.'),
        ('job_status', 'dedupe_key', 'The key that it was deduplicated by.'),
        ('job_status', 'priority', 'Higher goes first.'),
        ('job_status', 'attempt', 'Attempts so far, a running one included.'),
        ('job_status', 'run_at', 'When its next or last attempt was due. A FIFO job''s moves up to when its turn came.'),
        ('job_status', 'enqueued_at', 'When it was added.'),
        ('job_status', 'started_at', 'When its latest attempt began.'),
        ('job_status', 'finished_at', 'When it completed, was cancelled or died.'),
        ('job_status', 'last_error', 'A summary of its latest failure. iii.attempts has the traceback.'),
        ('job_status', 'parent_id', 'The job that enqueued it.'),
        ('job_status', 'progress', 'The last value given to job.progress.'),

        ('attempts', '', 'Every attempt that has ended. A snooze or a deploy spends none, and is in iii.reruns.'),
        ('attempts', 'job_id', 'The job''s receipt.'),
        ('attempts', 'attempt', 'From 1. It goes on rising after a redrive.'),
        ('attempts', 'outcome', 'completed, failed, rejected, timed_out, crashed or cancelled.'),
        ('attempts', 'worker', 'The name of the worker that ran it.'),
        ('attempts', 'started_at', 'When it was claimed.'),
        ('attempts', 'finished_at', 'When its end was recorded.'),
        ('attempts', 'error', 'The traceback, or why else it did not complete.'),

        ('dead_letters', '', 'Jobs that were rejected or ran out of attempts, until they are redriven or discarded.'),
        ('dead_letters', 'failed_at', 'When it died.'),
        ('dead_letters', 'holds_group', 'Whether its FIFO group waits for it (on_dead_letter: hold).'),
        ('dead_letters', 'max_attempts', 'Internal: its own limit, in place of the queue''s max_retries.'),
        ('dead_letters', 'seq', 'Internal: its place in its group, which a redrive restores.'),

        ('state', '', 'The key-value state. A job''s writes commit with its completion.'),
        ('state', 'scope', 'The namespace of the key.'),
        ('state', 'key', 'Unique within its scope.'),
        ('state', 'value', 'The current value.'),
        ('state', 'updated_at', 'When it was last written.'),
        ('state', 'job_id', 'The job that last wrote it; null for a write outside a job.'),

        ('queues', '', 'The queues and their settings, which iii-pg migrate writes from iii-config.yaml.'),
        ('queues', 'name', 'What producers call it.'),
        ('queues', 'type', 'standard or fifo.'),
        ('queues', 'message_group_field', 'The payload field that names a job''s group.'),
        ('queues', 'group_concurrency', 'The most attempts at once in one group, over all workers.'),
        ('queues', 'group_rate_limit', 'The most starts of one group over all workers, as 5/s.'),
        ('queues', 'concurrency', 'The most attempts at once, over all workers.'),
        ('queues', 'max_retries', 'Attempts in all, the first included.'),
        ('queues', 'backoff_ms', 'The wait after the first failed attempt.'),
        ('queues', 'backoff_multiplier', 'Each later wait is this many times longer.'),
        ('queues', 'max_backoff_ms', 'The longest wait between attempts.'),
        ('queues', 'timeout_ms', 'The time after which an attempt fails; null for no limit.'),
        ('queues', 'poll_interval_ms', 'How often an idle worker looks for jobs if nothing wakes it.'),
        ('queues', 'on_dead_letter', 'continue, or hold to stop a FIFO group behind its dead job.'),
        ('queues', 'dead_letter_function', 'Enqueued on default with the record of each job that dies.'),
        ('queues', 'rate_limit', 'The most starts over all workers, as 100/s, 600/min or 5000/h.'),
        ('queues', 'keep_completed_days', 'How long finished jobs and their attempts are kept; null for ever.'),
        ('queues', 'priority_field', 'The payload field that gives a job''s priority.'),
        ('queues', 'max_priority', 'The cap on that priority.'),
        ('queues', 'paused', 'While true, no job starts. Producers may still enqueue.'),
        ('queues', 'snoozed_until', 'No job starts before this, since a handler snoozed the whole queue.'),

        ('workers', '', 'Worker processes. A dead one stays until a live one notices: see seen_at.'),
        ('workers', 'id', 'New for each process.'),
        ('workers', 'name', 'As in iii.attempts.worker; host:pid unless worker_name is set.'),
        ('workers', 'host', 'The name of its machine.'),
        ('workers', 'pid', 'Its process id there.'),
        ('workers', 'queues', 'The queues that it serves.'),
        ('workers', 'started_at', 'When it joined.'),
        ('workers', 'seen_at', 'Its last heartbeat. There is one each second.'),
        ('workers', 'functions', 'The functions that it has handlers for.'),

        ('queue_stats', '', 'Exact counts for each queue. Reading it scans the unfinished jobs and dead letters.'),
        ('queue_stats', 'queue', 'The queue''s name.'),
        ('queue_stats', 'scheduled', 'Jobs that are not due yet.'),
        ('queue_stats', 'queued', 'Jobs that are due and have not started.'),
        ('queue_stats', 'running', 'Jobs that a worker has claimed.'),
        ('queue_stats', 'retrying', 'Jobs that have failed and await another attempt.'),
        ('queue_stats', 'suspended', 'Jobs that wait for a child, a signal or the end of a sleep.'),
        ('queue_stats', 'dead', 'Its rows in iii.dead_letters.'),
        ('queue_stats', 'oldest_queued_age', 'How long the oldest queued job has been due; null with none.'),

        ('audit_log', '', 'What operators did, each written in the commit that did it. It never expires.'),
        ('audit_log', 'at', 'When it was done.'),
        ('audit_log', 'actor', 'The dashboard''s user or the operating system''s, as the client reported it.'),
        ('audit_log', 'action', 'redrive, discard, cancel, signal, pause, resume or configure; pause_, resume_, run_ or delete_schedule; subscribe or unsubscribe.'),
        ('audit_log', 'queue', 'The queue acted on, or the job''s.'),
        ('audit_log', 'job_id', 'The job acted on; null for an action on a queue.'),
        ('audit_log', 'detail', 'For configure, {setting: [old, new]}; for a dead letter, its function and error.'),
        ('audit_log', 'role', 'The database role that logged in, as the server saw it.')
    ) v (relation, name, words) loop
        perform iii._comment(c.relation, c.name, c.words);
        -- A dead letter has most of a job's columns.
        if c.relation = 'job_status' and c.name not in ('', 'status', 'result', 'finished_at') then
            perform iii._comment('dead_letters', c.name, c.words);
        end if;
    end loop;
end $$;
