-- What the django.tasks backend asks of the database.

-- A job with each of its attempts, the running one included, and whether that one is its last.
create or replace function iii._job_history(receipt text) returns text
language plpgsql stable set enable_seqscan = off set jit = off as $$
declare
    job constant uuid := receipt;
begin
    return (
        select (to_jsonb(s) || jsonb_build_object(
            'attempts', array(
                select to_jsonb(a) from (
                    select attempt, outcome, worker, started_at, error
                    from iii.attempts where job_id = job
                    union all
                    select attempt, null, me.name, j.started_at, null
                    from iii._jobs j join iii._workers me on me.id = j.worker where j.id = job) a
                order by attempt),
            'last_chance', (
                select attempt - attempt_base >= coalesce(max_attempts, max_retries)
                from iii._jobs join iii.queues on name = queue where id = job)))::text
        from iii.job_status s where id = job);
end $$;
