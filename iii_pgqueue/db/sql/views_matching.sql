-- The one filter that searches and bulk actions share. It loads after the view that it returns.

-- An error's first line without its ids and numbers, so that like failures fall together.
create or replace function iii._cause(error text) returns text
language sql immutable parallel safe as $$
    select regexp_replace(
        left(split_part(coalesce(error, ''), e'\n', 1), 200) collate "C",
        '[0-9a-f]{8}-[0-9a-f-]{27}|0x[0-9a-f]+|(?<!HTTP |HTTP Error |Errno |status |code |[0-9])[0-9]+',
        '#', 'g')
$$;

-- The jobs that match every key of a filter (see Filter in db/jobs.py). It is inlined, so under
-- a custom plan the conditions of absent keys vanish.
create or replace function iii._matching(filter jsonb) returns setof iii._all_jobs
language sql stable as $$
    select * from iii._all_jobs
    where (not filter ? 'ids'
           or id = any (array(select jsonb_array_elements_text(filter -> 'ids')::uuid)))
      and (not filter ? 'queue' or queue = filter ->> 'queue')
      and (not filter ? 'function_id' or function_id = filter ->> 'function_id')
      and (not filter ? 'status' or status = filter ->> 'status' and source = case filter ->> 'status'
           when 'dead' then 'dead' when 'completed' then 'finished' when 'cancelled' then 'finished'
           else 'live' end)
      and (not filter ? 'group' or group_key = filter ->> 'group')
      and (not filter ? 'parent' or parent_id = (filter ->> 'parent')::uuid)
      and (not filter ? 'payload' or payload @> (filter -> 'payload'))
      and (not filter ? 'error' or strpos(last_error, filter ->> 'error') > 0)
      and (not filter ? 'until' or finished_at <= (filter ->> 'until')::timestamptz)
      and (not filter ? 'cause' or iii._cause(last_error) = filter ->> 'cause')
$$;
