-- The sweep's part for workflows: no job stays suspended for something that can no longer happen.

-- To its parent, a child that was deleted is one that was cancelled.
create or replace function iii._sweep_children(low tid, high tid) returns setof text
language plpgsql as $$
declare
    ids constant uuid[] := array(
        select child_id from iii._children
        where ctid >= low and ctid < high and status is null and not iii._job_exists(child_id)
        for update skip locked);
begin
    if ids <> '{}' then
        perform iii._tell_parents(ids, 'cancelled', null);
        update iii._children set error = 'deleted' where child_id = any (ids);
        return next format('told parents of %s children that were deleted', cardinality(ids));
    end if;
end $$;

-- Counts a wait's children again from their rows, if all have ended and no check will say so.
create or replace function iii._recount_children(j iii._jobs) returns void
language plpgsql as $$
begin
    -- The handler finds each result by its position, so one whose row is gone gets a failure.
    insert into iii._children (child_id, job_id, position, step, job_queue, function_id, status, error)
    select gen_random_uuid(), j.id, n, j.wait_step, j.queue, '', 'cancelled', 'deleted'
    from iii._steps s, generate_series(0, s.total - 1) n
    where s.job_id = j.id and name = j.wait_step and occurrence = 1
      and (select 1 from iii._children
           where job_id = j.id and step = j.wait_step and position = n limit 1) is null;

    insert into iii._wait_checks (queue, job_id, step, completed, dead, cancelled)
    select j.queue, j.id, name, c.completed - s.completed, c.dead - s.dead, c.cancelled - s.cancelled
    from iii._steps s, (
        select count(*) filter (where status = 'completed'), count(*) filter (where status = 'dead'),
               count(*) filter (where status = 'cancelled')
        from iii._children where job_id = j.id and step = j.wait_step) c (completed, dead, cancelled)
    where s.job_id = j.id and name = j.wait_step and occurrence = 1
      and not exists (select from iii._wait_checks where queue = j.queue and job_id = j.id);
    perform iii._notify_if_idle(j.queue);
end $$;

create or replace function iii._sweep_suspended(low tid, high tid) returns setof text
language plpgsql as $$
declare
    moment constant timestamptz := clock_timestamp();
    stranded record;
    j iii._jobs;
    woken integer := 0;
begin
    for stranded in
        select id, s.kind, s.total
        from iii._jobs job left join lateral (
            select * from iii._steps
            where job_id = job.id and name = wait_step and occurrence = wait_occurrence offset 0) s on true
        where job.ctid >= low and job.ctid < high and suspended_at is not null and worker is null
          and run_at > moment
          -- The checks have no index by job. They are read once, only for a job that looks stranded,
          -- and only if there are few enough to read them all.
          and case when s.kind is null or s.finished_at is not null
                     or s.kind = 'wait_for' and (
                         select 1 from iii._signals where job_id = job.id and name = s.name and not taken
                         limit 1) = 1
                     or s.total is not null and (
                         select 1 from iii._children where job_id = job.id and step = s.name
                           and status is null order by position desc limit 1) is null
                   then (select true from iii._wait_checks limit 1 offset 20000) is null
                    and job.id not in (select job_id from iii._wait_checks limit 20000) end
    loop
        select * into j from iii._jobs
        where id = stranded.id and suspended_at < moment and worker is null for update skip locked;
        continue when not found;
        woken := woken + 1;
        if stranded.kind is null then
            -- Its step is gone, so the handler will begin that wait again.
            delete from iii._children where job_id = j.id and step = j.wait_step;
            update iii._jobs set run_at = clock_timestamp(), suspended_at = null
            where id = j.id returning * into j;
            perform iii._rescheduled(j);
        elsif stranded.total is not null then
            perform iii._recount_children(j);
        else
            perform iii._check_wait_later(j.queue, j.id);
        end if;
    end loop;
    if woken > 0 then
        return next format('woke %s suspended jobs that nothing else would have', woken);
    end if;
end $$;
