-- The public view of schedules.

create or replace view iii.schedules as
select name, cron, timezone, queue, function_id, payload, paused, last_tick, last_job,
       case when not paused and (active or next_tick > statement_timestamp()) then next_tick end
           as next_tick,
       overlap, stored, active, skipped_ticks, last_skipped_tick, error, iii_trigger
from iii._schedules,
     lateral (select stored or coalesce(fingerprint in (select unnest(schedules) from iii._live_workers),
                                        false)) a (active);

do $$
begin
    perform iii._comment('schedules', name, words) from (values
        ('', 'Cron schedules, both stored and declared in code.'),
        ('name', 'The schedule''s name, which its jobs have in their metadata.'),
        ('cron', 'Its expression.'),
        ('timezone', 'The zone that the expression is read in.'),
        ('queue', 'The queue of its jobs.'),
        ('function_id', 'The function of its jobs.'),
        ('payload', 'The payload of its jobs.'),
        ('paused', 'Whether it is paused. Ticks that pass meanwhile never fire.'),
        ('last_tick', 'The last tick that made a job, or the time of a later run_now.'),
        ('last_job', 'That job.'),
        ('next_tick', 'Null if it is paused, has stopped or has no tick left. In the past if it is late.'),
        ('overlap', 'If false, a tick is skipped while last_job has not ended.'),
        ('stored', 'True if it was made by put; false if it is declared in code.'),
        ('active', 'Whether it is stored, or a live worker declares it.'),
        ('skipped_ticks', 'How many ticks were skipped so as not to overlap.'),
        ('last_skipped_tick', 'The last of those.'),
        ('error', 'Why its tick can''t be enqueued. Null once it has been.'),
        ('iii_trigger', 'Whether it is iii''s cron trigger: Sunday is 1, and each tick makes the payload.')
    ) c (name, words);
end $$;
