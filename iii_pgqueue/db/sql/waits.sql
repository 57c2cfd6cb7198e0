-- Suspending a job, and waking it.
--
-- A suspension, a signal and a child's end may commit in any order, and none may wait for another.
-- So each inserts a wait check, and a worker runs those under the queue's lock. Whichever commits
-- last, its check is run when all of them are in sight.

-- The `run_at` of a job that waits with no deadline.
create or replace function iii._never() returns timestamptz
language sql immutable parallel safe as $$
    select timestamptz '9999-01-01 00:00+00'
$$;

create or replace function iii._check_wait_later(q text, job uuid) returns void
language plpgsql as $$
begin
    insert into iii._wait_checks (queue, job_id) values (q, job);
    perform iii._notify_if_idle(q);
end $$;

-- Frees a running job's slot until its wait is over. It spends no attempt, and gets a fresh set.
create or replace function iii._suspend(j iii._jobs, step text, step_occurrence integer) returns void
language plpgsql as $$
declare
    wait iii._steps;
begin
    update iii._steps set suspensions = suspensions + 1
    where job_id = j.id and name = step and occurrence = step_occurrence returning * into wait;
    update iii._jobs
    set worker = null, started_at = null, attempt = attempt - 1, attempt_base = attempt - 1,
        crashes = 0, lost_connections = 0, has_steps = true, suspended_at = clock_timestamp(),
        wait_step = step, wait_occurrence = step_occurrence, due_at = null,
        run_at = greatest(coalesce(wait.deadline, iii._never()), clock_timestamp())
    where id = j.id returning * into j;
    perform iii._rescheduled(j);
    if wait.kind <> 'sleep' then
        perform iii._check_wait_later(j.queue, j.id);
    end if;
end $$;

-- Notes which step awaits jobs that were just enqueued. See Children in db/steps.py.
create or replace function iii._add_children(children jsonb) returns void
language plpgsql as $$
declare
    job constant uuid := children ->> 'job';
    ids constant uuid[] := string_to_array(children ->> 'ids', ',');
    q constant text := (select queue from iii._jobs where id = job);
    any_in_fifo boolean;
    stuck record;
begin
    with added as materialized (
        select c.*, n from unnest(ids) with ordinality u (child, n), lateral (
            select id, queue, function_id from iii._jobs where id = child offset 0) c
    ), noted as (
        insert into iii._children (child_id, job_id, position, step, job_queue, function_id)
        select id, job, (children -> 'first')::integer + n - 1, children ->> 'step', q, function_id
        from added)
    select bool_or((select type = 'fifo' from iii.queues where name = queue)) into any_in_fifo
    from (select distinct queue from added) queues;
    if not any_in_fifo then
        return;  -- the walk below is as long as the workflow is deep
    end if;

    with recursive ancestors (id) as (
        select job
        union all
        select (select job_id from iii._children where child_id = id) from ancestors
        where id is not null)
    select a.id, a.queue, a.group_key into stuck
    from ancestors, lateral (select * from iii._jobs j where j.id = ancestors.id offset 0) a
    where a.group_key is not null and exists (select from iii.queues where name = a.queue and type = 'fifo')
      and exists (select from iii._jobs c where c.id = any (ids) and c.queue || '' = a.queue
                    and c.group_key || '' = a.group_key)
    limit 1;
    if found then
        raise exception using errcode = 'II007', message = format(
            'step %s has a child in group %s of FIFO queue %s, which job %s holds until that child '
            'ends, so it could never start: give the child another queue or group',
            children -> 'step', to_json(stuck.group_key), to_json(stuck.queue), stuck.id);
    end if;
end $$;

-- Tells the parents that await any of these jobs how they have ended or, with a null `ending`, that
-- they have come back from the dead letters. A failure that is final stays as it is.
create or replace function iii._tell_parents(ids uuid[], ending text, results jsonb) returns void
language plpgsql as $$
declare
    queues text[];
begin
    with told as (
        update iii._children
        set status = ending, result = results -> child_id::text,
            error = case ending
                when 'dead' then (select last_error from iii.dead_letters where id = child_id)
                when 'cancelled' then (select last_error from iii._finished where id = child_id) end
        where child_id = any (ids) and not final and (status is null) = (ending is not null)
        returning job_queue, job_id, step
    ), checks as (
        insert into iii._wait_checks (queue, job_id, step, completed, dead, cancelled)
        select job_queue, job_id, step, count(*) filter (where ending = 'completed'),
               count(*) filter (where ending = 'dead') - count(*) filter (where ending is null),
               count(*) filter (where ending = 'cancelled')
        from told group by 1, 2, 3
        returning queue)
    select array_agg(distinct queue) into queues from checks;
    if queues is not null then
        perform iii._notify_if_idle(q) from unnest(queues) q;
    end if;
end $$;

create or replace function iii._wait_is_over(job uuid, step text, step_occurrence integer)
returns boolean
language plpgsql as $$
begin
    return (select finished_at is not null or kind = 'wait_for' and exists (
                select from iii._signals where job_id = job and name = step and not taken)
            from iii._steps where job_id = job and name = step and occurrence = step_occurrence);
end $$;

-- Makes those of these jobs due that are suspended in a wait that is over. Returns how many.
create or replace function iii._wake(q text, ids uuid[]) returns integer
language plpgsql as $$
declare
    job uuid;
    j iii._jobs;
    woken integer := 0;
begin
    for job in select id from iii._jobs
               where id = any (ids) and suspended_at is not null and worker is null
                 and run_at > clock_timestamp() and iii._wait_is_over(id, wait_step, wait_occurrence)
    loop
        update iii._jobs set run_at = clock_timestamp(), due_at = null, suspended_at = null
        where ctid = (select ctid from iii._jobs where id = job for update skip locked)
        returning * into j;
        if found then
            woken := woken + 1;
            perform iii._rescheduled(j);
        else
            -- An open transaction is cancelling it. We can't wait for that, and it may roll back.
            insert into iii._wait_checks (queue, job_id) values (q, job);
        end if;
    end loop;
    return woken;
end $$;

-- Runs a bounded number of the checks made since `since`, under the queue's lock. `resume` is set
-- if more remain.
create or replace function iii._run_wait_checks(
    q text, since timestamptz, out woken integer, out resume timestamptz
)
language plpgsql as $$
declare
    ids uuid[];
begin
    with taken as (
        delete from iii._wait_checks
        where ctid = any (array(
            select ctid from iii._wait_checks where queue = q and at >= since order by at limit 2000))
        returning *
    ), sums as materialized (
        -- Not by ctid: the version that gets locked may be newer than this statement can see.
        select *, (select true from iii._steps s where s.job_id = g.job_id and name = step
                     and occurrence = 1 for update skip locked) as locked
        from (select job_id, step, sum(completed) as completed, sum(dead) as dead,
                     sum(cancelled) as cancelled
              from taken where step is not null group by 1, 2) g
    ), again as (
        -- Whoever has the step's row locked may be waiting for this queue's lock.
        insert into iii._wait_checks (queue, job_id, step, completed, dead, cancelled)
        select q, job_id, step, completed, dead, cancelled from sums
        where locked is null
          and (select 1 from iii._steps s where s.job_id = sums.job_id and name = step limit 1) = 1
    ), counted as (
        update iii._steps s
        set completed = s.completed + sums.completed, dead = s.dead + sums.dead,
            cancelled = s.cancelled + sums.cancelled,
            finished_at = case when s.completed + s.dead + s.cancelled
                                    + sums.completed + sums.dead + sums.cancelled >= total
                               then clock_timestamp() end
        from sums where locked and s.job_id = sums.job_id and s.name = sums.step and s.occurrence = 1
    )
    select array_agg(job_id), case when count(*) = 2000 then max(at) end into ids, resume from taken;
    woken := iii._wake(q, ids);
end $$;

-- Ends a `wait_for` with the next signal or, past its deadline, with a timeout; else it goes on
-- waiting. `effects` record the wait, the first time. Returns the step, as _read_steps does.
create or replace function iii._take_signal(
    w bigint, claims jsonb, effects jsonb, job uuid, step text, step_occurrence integer
) returns text
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set jit = off set lock_timeout = '100ms' as $$
declare
    wait iii._steps;
    next iii._signals;
    earlier integer;
begin
    perform iii._commit_steps(w, claims, null, 100);
    -- A timeout that a redrive has taken back is recorded anew, and keeps its count of runs.
    delete from iii._steps
    where job_id = job and name = step and occurrence = step_occurrence
      and error is not null and finished_at is null
    returning suspensions into earlier;
    if not exists (
        select from iii._steps where job_id = job and name = step and occurrence = step_occurrence
    ) then
        perform iii._apply_effects(effects);
    end if;
    if earlier > 0 then
        update iii._steps set suspensions = earlier
        where job_id = job and name = step and occurrence = step_occurrence;
    end if;
    select * into wait from iii._steps
    where job_id = job and name = step and occurrence = step_occurrence and finished_at is null;
    if found then
        select * into next from iii._signals
        where job_id = job and name = step and not taken and (sent_at > wait.deadline) is not true
        order by sent_at limit 1;
        if found or wait.deadline <= clock_timestamp() then
            update iii._steps
            set finished_at = clock_timestamp(), value = next.data,
                error = case when next.id is null then '{"text": "timed out"}'::jsonb end
            where job_id = job and name = step and occurrence = step_occurrence;
            update iii._signals set taken = true, data = null
            where job_id = job and id = next.id and dedupe_key is not null;
            delete from iii._signals where job_id = job and id = next.id and dedupe_key is null;
        end if;
    end if;
    return iii._read_steps(job, step, step_occurrence);
end $$;

-- Returns `sent`, `ended` or `unknown`. A refusal is not raised, since that would abort the
-- caller's transaction.
create or replace function iii._send_signal(receipt text, signal_name text, body text, key text)
returns text
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    job constant uuid := receipt;
    j record;
begin
    select queue, status into j from iii.job_status where id = job;
    if not found then
        return 'unknown';
    elsif j.status in ('completed', 'cancelled') then
        return 'ended';
    end if;
    insert into iii._signals (job_id, id, name, dedupe_key, data)
    values (job, gen_random_uuid(), signal_name, key, body::jsonb) on conflict do nothing;
    if found then
        perform iii._check_wait_later(j.queue, job);
    end if;
    return 'sent';
end $$;

create or replace function iii.signal(
    receipt uuid, name text, data jsonb default null, dedupe_key text default null
) returns boolean
language plpgsql as $$
declare
    body constant text := coalesce(data, 'null')::text;
    answer text;
    -- The limits that the Python client checks before it sends anything.
    problem text := case
        when coalesce(octet_length(name), 0) not between 1 and 512 then 'name must have 1 to 512 bytes'
        when octet_length(dedupe_key) not between 1 and 512 then 'dedupe_key must have 1 to 512 bytes'
        when octet_length(body) > 1048576 then 'data is over 1 MiB'
        when data @? 'strict $.**{100} ? (@.type() == "array" || @.type() == "object")'
            then 'data is over 100 levels deep'
    end;
begin
    if problem is null then
        answer := iii._send_signal(receipt::text, name, body, dedupe_key);
        problem := case answer when 'unknown' then format('there is no job %s', receipt) end;
    end if;
    if problem is not null then
        raise exception using errcode = 'invalid_parameter_value', message = 'iii.signal: ' || problem;
    end if;
    return answer = 'sent';
end $$;

comment on function iii.signal is
    'Sends a signal to a job, in the current transaction. False if it has completed or was cancelled.';

-- The jobs that these await and that have ended as `wanted`, at any depth.
create or replace function iii._awaited_descendants(ids uuid[], wanted text[]) returns uuid[]
language plpgsql as $$
declare
    descendants uuid[] := '{}';
begin
    loop
        ids := array(select child_id from iii._children
                     where job_id = any (ids) and status = any (wanted) and not final);
        exit when ids = '{}';
        descendants := descendants || ids;
    end loop;
    return descendants;
end $$;
