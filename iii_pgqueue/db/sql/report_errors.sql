-- What is failing, and why. It only reads.

-- The 100 commonest kinds of dead letter, among the newest 20,000 that match.
create or replace function iii._dead_groups(filter jsonb) returns text
language plpgsql stable set plan_cache_mode = force_custom_plan set jit = off as $$
begin
    if filter ? 'queue' then
        perform iii._require_queue(filter ->> 'queue');
    end if;
    return (
        with errors as (
            select queue, function_id, last_error, count(*) as jobs, max(id::text collate "C") as id,
                   min(finished_at) as first_at, max(finished_at) as last_at
            from (select id, queue, function_id, last_error, finished_at from iii._matching(filter)
                  where source = 'dead' order by id desc limit 20000) newest
            group by 1, 2, 3)
        select coalesce(json_agg(g), '[]') from (
            select queue, function_id, iii._cause(last_error) as cause, sum(jobs) as jobs,
                   case when count(*) = 1 then left(split_part(min(last_error), e'\n', 1), 200)
                        else iii._cause(min(last_error)) end as error,
                   max(id) as example, min(first_at) as first_at, max(last_at) as last_at
            from errors group by 1, 2, 3 order by 4 desc, 1, 2, 3 limit 100) g);
end $$;

-- How many dead letters match, and when the last of them died.
create or replace function iii._dead_count(filter jsonb) returns text
language plpgsql stable set plan_cache_mode = force_custom_plan set jit = off as $$
begin
    if filter ? 'queue' then
        perform iii._require_queue(filter ->> 'queue');
    end if;
    return (select json_build_array(count(*), max(finished_at))
            from iii._matching(filter) where source = 'dead');
end $$;
