-- Dedupe keys: taking one at an enqueue, and freeing it.

-- Takes the key for `job`, or returns the job that has it.
create or replace function iii._take_key(q text, k text, job uuid, seconds float8) returns uuid
language plpgsql as $$
declare
    held iii._dedupe;
    expiry constant timestamptz := clock_timestamp() + make_interval(secs => seconds);
begin
    loop
        insert into iii._dedupe values (q, k, job, expiry) on conflict do nothing;
        if found then
            insert into iii._unstarted select job where expiry is null;
            return job;
        end if;
        select * into held from iii._dedupe where queue = q and key = k;
        continue when not found;
        if held.expires_at > clock_timestamp() then
            return held.job_id;
        elsif held.expires_at is not null then
            delete from iii._dedupe where queue = q and key = k and expires_at = held.expires_at;
            continue;
        end if;
        -- A claim must delete this row, so our lock keeps the job from starting before we commit.
        perform from iii._unstarted where job_id = held.job_id for key share;
        if not found then
            delete from iii._dedupe
            where queue = q and key = k and job_id = held.job_id and expires_at is null;
            continue;
        elsif expiry is not null then
            update iii._dedupe set expires_at = expiry
            where queue = q and key = k and job_id = held.job_id;
            continue when not found;
        end if;
        return held.job_id;
    end loop;
end $$;

-- Frees the dedupe keys of jobs about to start. A job that an open transaction has enqueued again
-- must not start before that commits, so it is put off. Returns the rest.
create or replace function iii._free_keys(row_ids tid[]) returns tid[]
language plpgsql as $$
declare
    j record;
begin
    for j in select ctid, id, queue, dedupe_key from iii._jobs
             where ctid = any (row_ids) and dedupe_key is not null loop
        delete from iii._dedupe where ctid = (
            select ctid from iii._dedupe
            where queue = j.queue and key = j.dedupe_key and job_id = j.id and expires_at is null
            for update skip locked);
        delete from iii._unstarted where ctid = (
            select ctid from iii._unstarted where job_id = j.id for update skip locked);
        if not found and exists (select from iii._unstarted where job_id = j.id) then
            update iii._jobs set run_at = clock_timestamp() + '50 ms' where ctid = j.ctid;
            row_ids := array_remove(row_ids, j.ctid);
        end if;
    end loop;
    return row_ids;
end $$;

-- Frees the key of a job that will never start. It may wait for a producer that has enqueued the
-- job again, so the caller must hold no job's row yet.
create or replace function iii._free_key_of(j iii._jobs) returns void
language plpgsql as $$
begin
    delete from iii._unstarted where job_id = j.id;
    delete from iii._dedupe
    where queue = j.queue and key = j.dedupe_key and job_id = j.id and expires_at is null;
end $$;
