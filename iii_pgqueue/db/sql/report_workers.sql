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

-- The n jobs that each worker has held longest. No index has `worker`, so this is a scan.
create or replace function iii._report_running(n integer) returns text
language plpgsql stable set jit = off as $$
declare
    report text;
begin
    -- Unlike RETURN or SELECT INTO, EXECUTE may scan in parallel.
    execute $query$
        select coalesce(json_agg(r order by started_at, id), '[]') from (
            select id, worker::text, queue, function_id, attempt, started_at, revoked,
                   left(progress::text, 160) as progress,
                   row_number() over (partition by worker order by started_at, id) as place
            from iii._jobs where worker is not null) r
        where place <= $1
    $query$ into report using n;
    return report;
end $$;
