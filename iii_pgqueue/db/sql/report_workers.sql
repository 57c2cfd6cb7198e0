-- The workers, and what they are doing. It only reads.

-- Each has the keys of iii._worker_status too. A worker that is not heard from is not known to run
-- anything, so the jobs that it still has count as `claimed` only. Built-in functions are left out.
create or replace function iii._report_workers() returns text
language sql stable as $$
    select coalesce(jsonb_agg(to_jsonb(r) || iii._worker_status(id) order by name, id), '[]')::text
    from (select id, name, host, pid, queues, started_at, seen_at, claimed,
                 case when seen_at > statement_timestamp() - interval '15 seconds' then claimed
                      else 0 end as running,
                 array(select f from unnest(functions) f
                       where f !~ '^(iii::|state::(get|set|delete|update|list|list_groups)$)'
                       order by f) as functions
          from iii.workers, lateral (select coalesce(sum(held), 0) from iii._slots
                                     where worker = id) slots (claimed)) r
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
            select id, worker, queue, function_id, attempt, started_at, revoked,
                   left(progress::text, 160) as progress,
                   row_number() over (partition by worker order by started_at, id) as place
            from iii._jobs where worker is not null) r
        where place <= $1
    $query$ into report using n;
    return report;
end $$;
