-- Reports on groups. Nothing here writes or locks a row.

-- For each queue with groups, or for `q` alone: how many it has, how many of those have due jobs that
-- a limit holds back, and the `n` largest of each kind.
create or replace function iii._report_groups(q text, n integer) returns text
language plpgsql stable set jit = off set plan_cache_mode = force_custom_plan as $$
begin
    return (
        select coalesce(json_object_agg(queue, summary), '{}') from (
            select queue, json_build_object(
                'groups', count(*), 'limited_groups', count(*) filter (where limited),
                'largest', json_agg(shown order by nth) filter (where nth <= n),
                'limited', coalesce(json_agg(shown order by nth) filter (where limited and nth_alike <= n), '[]'))
            from (select s.*, row_number() over (partition by queue order by jobs desc, group_key) as nth,
                         row_number() over (partition by queue, limited order by jobs desc, group_key) as nth_alike
                  from (select *, limited_by is not null and due > 0 as limited from iii.group_stats
                        where q is null or queue = q) s) ranked,
            lateral (select group_key, jobs, running, due, limited_by, limited_until,
                            extract(epoch from oldest_due_age)::float8 as oldest_due_age) shown
            group by queue) summaries (queue, summary));
end $$;

-- The limit that keeps a job's group from starting a job now, or null.
create or replace function iii._group_limit(config iii.queues, g text) returns json
language plpgsql stable as $$
declare
    held constant record := iii._group_held_until(config, g, statement_timestamp());
begin
    if held.until is not null then
        return json_build_object('rate_limit', held.limited_by, 'until', held.until);
    elsif config.type = 'standard'
          and cardinality(iii._still_running(config.name, g, null)) >= config.group_concurrency then
        return json_build_object('concurrency', config.group_concurrency);
    end if;
    return null;
end $$;
