-- Which suspended FIFO heads keep which others waiting. See GroupWait in db/steps.py.
--
-- Children alone form trees, so every circle of waits passes through a job that is parked behind a
-- head. Each walk stops at the first FIFO group that it meets, so no child is read twice.
create or replace function iii._waits_between_groups() returns text
language sql stable set jit = off as $$
    with recursive fifo as materialized (
        select name from iii.queues where type = 'fifo'
    ), heads as materialized (
        select id, queue, group_key from iii._jobs j
        where queue in (table fifo) and stage = 'ready' and suspended_at is not null
          and worker is null and run_at = iii._never()
    ), awaited (head, id, queue, group_key) as (
        select id, id, null::text collate "C", null::text collate "C" from heads
        union all
        select a.head, c.* from awaited a, lateral (
            select j.id, j.queue, case when j.queue in (table fifo) then j.group_key end
            from iii._children c, lateral (select * from iii._jobs where id = child_id offset 0) j
            where c.job_id = a.id and c.status is null
              and (j.queue in (table fifo) or j.suspended_at is not null) offset 0) c
        where a.group_key is null
    ), waits as materialized (
        select distinct on (a.head, h.id) a.head, a.id, queue, group_key, h.id as front
        from awaited a join heads h using (queue, group_key) order by a.head, h.id, a.id)
    select coalesce(json_agg(json_build_array(head, id, queue, group_key, front) order by head), '[]')::text
    from waits where front in (select head from waits)
$$;
