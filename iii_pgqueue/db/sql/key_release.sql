-- Called by _end_jobs with the ended jobs that had a dedupe key. It must never wait.
create or replace function iii._keyed_jobs_ended(ids uuid[], queues text[], keys text[]) returns void
language plpgsql as $$
begin
    delete from iii._unstarted where ctid = any (array(
        select ctid from iii._unstarted where job_id = any (ids) for update skip locked));
end $$;
