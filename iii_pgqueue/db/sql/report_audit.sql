-- The audit log, for the dashboard. It only reads.

-- Newest first. `before` is the `id` of the last entry of the previous page.
create or replace function iii._report_audit(before bigint, n integer) returns text
language sql stable as $$
    select coalesce(json_agg(r order by id desc), '[]')::text from (
        select id, at, actor, role, action, queue, job_id, detail from iii._audit
        where id < coalesce(before, 9223372036854775807) order by id desc limit n) r
$$;
