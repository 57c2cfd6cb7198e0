-- The audit log, for the dashboard. It only reads.

-- The rows that match every key of a filter: actor, action, queue, job and before. It is inlined.
create or replace function iii._audit_matching(filter jsonb) returns setof iii._audit
language sql stable as $$
    select * from iii._audit
    where (not filter ? 'actor' or strpos(lower(actor), lower(filter ->> 'actor')) > 0)
      and (not filter ? 'action' or action = filter ->> 'action')
      and (not filter ? 'queue' or queue = filter ->> 'queue')
      and (not filter ? 'job' or job_id = (filter ->> 'job')::uuid)
      and (not filter ? 'before' or began < iii._moment((filter ->> 'before')::bigint))
$$;

-- The latest n actions, and the `before` of the next page. One action on many jobs is one entry.
create or replace function iii._report_audit(filter jsonb, n integer) returns text
language plpgsql stable set plan_cache_mode = force_custom_plan set jit = off as $$
begin
    return (
        -- Each step skips to the action before, however many rows this one has.
        with recursive moments (moment, place) as (
            select max(began), 1 from iii._audit_matching(filter)
            union all
            select (select max(began) from iii._audit_matching(filter) where began < moment), place + 1
            from moments where moment is not null and place <= n
        ), entries as (
            select moment, e.* from moments, lateral (
                select min(id) as id, actor, role, action, sum(jobs) as jobs,
                       array_remove(array_agg(queue order by queue), null) as queues
                from (select min(id) as id, actor, role, action, queue, count(job_id) as jobs,
                             case when job_id is null then id end as alone
                      from iii._audit_matching(filter) where began = moment
                      group by actor, role, action, queue, alone) by_queue
                group by actor, role, action, alone) e
            where place <= n)
        select json_build_object(
            'entries', array(select to_json(r) from (
                select e.id, at, e.actor, e.role, e.action, queues, jobs, detail,
                       array(select job_id from iii._audit_matching(filter)
                             where began = moment and action = e.action and job_id is not null
                             limit least(jobs, 20)) as job_ids
                from entries e join iii._audit using (id) order by moment desc, e.id desc) r),
            'next', (select iii._micros(moment) from moments where place = n and exists (
                         select from moments where place > n and moment is not null))));
end $$;
