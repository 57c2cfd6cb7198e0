-- The public views of a job's steps, and of its runs that spent no attempt.

create or replace view iii.steps as
select job_id, name, occurrence, kind,
       case when error is not null and kind = 'wait_for' then 'timed_out'
            when error is not null or finished_at is not null and dead + cancelled > 0 then 'failed'
            when finished_at is not null or kind = 'sleep' and deadline <= statement_timestamp()
                then 'completed'
            else 'waiting' end as status,
       coalesce(value, (select result from iii._children c
                        where kind = 'call' and c.job_id = s.job_id and step = name limit 1)) as value,
       coalesce(error ->> 'summary', (
           select c.error from iii._children c
           where kind = 'call' and c.job_id = s.job_id and step = name limit 1)) as error,
       final, coalesce(started_at, finished_at) as started_at, deadline,
       coalesce(finished_at, case when kind = 'sleep' and deadline <= statement_timestamp()
                                  then deadline end) as finished_at,
       suspensions, total as children, completed as children_completed, dead as children_dead,
       cancelled as children_cancelled
from iii._steps s;

create or replace view iii.reruns as
select job_id, attempt, cause, detail, worker, started_at, finished_at from iii._reruns;

do $$
begin
    perform iii._comment(relation, name, words) from (values
        ('steps', '', 'Each step that a job has recorded, or waits in. Kept as long as the job.'),
        ('steps', 'job_id', 'The job''s receipt.'),
        ('steps', 'name', 'What the handler called it.'),
        ('steps', 'occurrence', 'From 1. Only sleep and wait_for may repeat a name.'),
        ('steps', 'kind', 'once, call, gather, sleep or wait_for.'),
        ('steps', 'status', 'waiting, completed, failed or timed_out.'),
        ('steps', 'value', 'What once or call returned, or the signal''s data.'),
        ('steps', 'error', 'A summary of what once raised, or of why call''s child failed.'),
        ('steps', 'final', 'Whether the handler went on past its failure, which then can''t be redriven.'),
        ('steps', 'started_at', 'When the wait began; for once, when it was recorded.'),
        ('steps', 'deadline', 'When a sleep ends, or a wait_for times out.'),
        ('steps', 'finished_at', 'When it ended.'),
        ('steps', 'suspensions', 'How many runs of the handler ended by waiting here.'),
        ('steps', 'children', 'How many children call or gather enqueued.'),
        ('steps', 'children_completed', 'Those that have completed, as last counted by a worker.'),
        ('steps', 'children_dead', 'Those that are dead, likewise.'),
        ('steps', 'children_cancelled', 'Those that were cancelled, likewise.'),

        ('reruns', '', 'Every run that spent no attempt, and had to be repeated.'),
        ('reruns', 'job_id', 'The job''s receipt.'),
        ('reruns', 'attempt', 'The attempt that it would have been.'),
        ('reruns', 'cause', 'snoozed, interrupted (a lost connection), process_died, handed_back or released.'),
        ('reruns', 'detail', 'The cause in words.'),
        ('reruns', 'worker', 'The name of the worker that ran it.'),
        ('reruns', 'started_at', 'When it was claimed.'),
        ('reruns', 'finished_at', 'When its end was recorded.')
    ) v (relation, name, words);
end $$;
