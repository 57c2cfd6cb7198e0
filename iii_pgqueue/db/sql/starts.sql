-- What a job's enqueue options decide as it is about to start. Nothing here waits for a producer.

-- A claim's last step, for locked rows of which some have a dedupe key or an expiry. Returns the
-- rows that must now start.
create or replace function iii._confirm_starts(row_ids tid[]) returns tid[]
language plpgsql as $$
declare
    j record;
    confirmed tid[] := '{}';
    expired uuid[];
begin
    for j in select ctid as row_id, id, queue, dedupe_key, expires_at from iii._jobs
             where ctid = any (row_ids) loop
        if j.expires_at <= clock_timestamp() then
            expired := expired || j.id;
            continue;
        elsif j.dedupe_key is not null then
            continue when not iii._free_key_to_start(j.id, j.queue, j.dedupe_key);
        end if;
        if j.expires_at is not null then
            -- A job that has started may have done part of its work, so its retries never expire.
            update iii._jobs set expires_at = null where ctid = j.row_id returning ctid into j.row_id;
        end if;
        confirmed := confirmed || j.row_id;
    end loop;
    if expired is not null then
        perform iii._expire(expired);
    end if;
    return confirmed;
end $$;

-- The caller has locked their rows.
create or replace function iii._expire(ids uuid[]) returns void
language plpgsql as $$
begin
    update iii._jobs set last_error = 'expired' where id = any (ids);
    perform iii._end_jobs_unlocked(ids, 'cancelled');
end $$;

-- Frees a key that is held until its job starts, and says whether the job may. One that an open
-- transaction has enqueued again must not start before that commits, so it is put off.
create or replace function iii._free_key_to_start(job uuid, q text, k text) returns boolean
language plpgsql as $$
declare
    since timestamptz;
    j iii._jobs;
begin
    delete from iii._dedupe where ctid = (
        select ctid from iii._dedupe
        where queue = q and key = k and job_id = job and expires_at is null and not until_finished
        for update skip locked);
    delete from iii._unstarted where ctid = (
        select ctid from iii._unstarted where job_id = job for update skip locked);
    if found or not exists (select from iii._unstarted where job_id = job) then
        return true;
    end if;

    -- A duplicate's FOR KEY SHARE lets this through.
    update iii._unstarted set put_off_at = coalesce(put_off_at, clock_timestamp()) where ctid = (
        select ctid from iii._unstarted where job_id = job for no key update skip locked)
    returning put_off_at into since;
    -- The wait doubles, or many such jobs would take up every claim for as long as the transaction
    -- stays open. iii._run_timers cuts a long wait short.
    update iii._jobs set run_at = clock_timestamp() + greatest(clock_timestamp() - since, '50 ms')
    where id = job returning * into j;
    perform iii._rescheduled(j);
    return false;
end $$;
