-- Dedupe keys: taking one at an enqueue, and what a duplicate does to the job that has it.
--
-- A key is held until a time (`expires_at`), until its job ends (`until_finished`), or else until
-- its job starts. In the last two cases the job's own row has the last word, so a key that was not
-- freed when it should have been holds nothing.

-- Takes the key for `job`, or returns the job that has it. `body` and `extras` are the new job's
-- payload and metadata, for a debounce.
create or replace function iii._take_dedupe_key(
    q text, fn text, job uuid, options jsonb, body jsonb, extras jsonb
) returns uuid
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    k constant text := options ->> 'dedupe_key';
    to_the_end constant boolean := options @> '{"dedupe_until": "finished"}';
    expiry constant timestamptz :=
        clock_timestamp() + make_interval(secs => (options ->> 'dedupe_for')::float8);
    held iii._dedupe;
    waiting boolean;
    holds boolean;
begin
    loop
        -- The function '' stands for all of the queue's.
        insert into iii._dedupe (queue, key, function_id, job_id, expires_at, until_finished)
        select q, k, fn, job, expiry, to_the_end
        where not exists (select from iii._dedupe where queue = q and key = k and function_id = '')
        on conflict do nothing;
        if found then
            insert into iii._unstarted (job_id) select job where expiry is null;
            return job;
        end if;
        select * into held from iii._dedupe where queue = q and key = k and function_id in ('', fn)
        order by function_id limit 1;
        continue when not found;
        if held.expires_at > clock_timestamp() then
            return held.job_id;
        end if;

        -- A claim must delete this row, so our lock keeps the job from starting before we commit.
        perform from iii._unstarted where job_id = held.job_id and held.expires_at is null
        for key share;
        waiting := found;
        holds := (waiting or held.until_finished) and exists (
            select from iii._jobs
            where id = held.job_id and (expires_at <= clock_timestamp()) is not true);
        if holds and waiting and options ? 'debounce' then
            holds := iii._debounce(held.job_id, options, body, extras);
        end if;

        if not holds then
            delete from iii._dedupe
            where (queue, key, function_id, job_id) = (q, k, held.function_id, held.job_id)
              and expires_at is not distinct from held.expires_at;
            continue;
        elsif not held.until_finished and (expiry is not null or to_the_end) then
            -- The duplicate asks for a longer hold than the key has.
            update iii._dedupe set expires_at = expiry, until_finished = to_the_end
            where (queue, key, function_id, job_id) = (q, k, held.function_id, held.job_id)
              and expires_at is null and not until_finished;
            continue when not found;
        end if;
        return held.job_id;
    end loop;
end $$;

-- Gives a waiting job a duplicate's payload, and starts its wait again. Returns false if the
-- duplicate must become a job of its own.
create or replace function iii._debounce(job uuid, options jsonb, body jsonb, extras jsonb)
returns boolean
language plpgsql as $$
declare
    latest timestamptz;
    due timestamptz;
    j iii._jobs;
begin
    select enqueued_at + make_interval(secs => (options ->> 'debounce_max')::float8) into latest
    from iii._jobs where id = job;
    if latest <= clock_timestamp() then
        -- A claim skips a locked row, so duplicates that queued up for it could keep an overdue
        -- job from ever starting.
        select * into j from iii._jobs where id = job for update skip locked;
    else
        select * into j from iii._jobs where id = job for update;
    end if;
    if not found then
        return false;
    end if;

    due := least(clock_timestamp() + make_interval(secs => (options ->> 'debounce')::float8), latest);
    if due < clock_timestamp() then
        -- A job that is already due keeps its place in the queue.
        due := least(j.run_at, clock_timestamp());
    end if;
    update iii._jobs
    set payload = body, metadata = extras, run_at = due,
        expires_at = coalesce(due + make_interval(secs => (options ->> 'expires_in')::float8),
                              expires_at + (due - run_at))
    where id = job returning * into j;
    perform iii._rescheduled(j);
    return true;
end $$;

-- Frees the key of a job that will never start. It may wait for a producer that has enqueued the
-- job again, so the caller must hold no job's row yet.
create or replace function iii._free_key_of(j iii._jobs) returns void
language plpgsql as $$
begin
    delete from iii._unstarted where job_id = j.id;
    delete from iii._dedupe
    where queue = j.queue and key = j.dedupe_key and job_id = j.id
      and expires_at is null and not until_finished;
end $$;

-- Called by _end_jobs with the ended jobs that had a dedupe key. It must never wait, so it skips the
-- rows that a producer has locked. Those hold nothing once the job is gone, and the sweep removes them.
create or replace function iii._keyed_jobs_ended(ids uuid[], queues text[], keys text[]) returns void
language plpgsql as $$
begin
    delete from iii._dedupe where ctid = any (array(
        select (select ctid from iii._dedupe
                where queue = q and key = k and job_id = job and expires_at is null
                for update skip locked)
        from (select unnest(ids), unnest(queues), unnest(keys)) ended (job, q, k)));
    delete from iii._unstarted where ctid = any (array(
        select ctid from iii._unstarted where job_id = any (ids) for update skip locked));
end $$;
