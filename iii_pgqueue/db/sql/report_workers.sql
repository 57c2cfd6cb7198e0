-- The workers, and what they are doing. It only reads.

create or replace function iii._report_workers() returns text
language sql stable as $$
    select coalesce(json_agg(r order by name, id), '[]')::text from (
        select w.*, id in (select id from iii._live_workers) as alive,
               (select coalesce(sum(held), 0) from iii._slots where worker = id) as running
        from iii.workers w) r
$$;

-- How many of a supervisor's processes have joined and are heard from.
create or replace function iii._report_processes(k bigint) returns text
language sql stable as $$
    select count(*)::text from iii._live_workers where supervisor = k
$$;
