-- The one filter that searches and bulk actions share. It loads after the view that it returns.

-- A LIKE pattern for text that contains `words`.
create or replace function iii._containing(words text) returns text
language sql immutable parallel safe as $$
    select '%' || replace(replace(replace(words, e'\\', e'\\\\'), '%', e'\\%'), '_', e'\\_') || '%'
$$;

-- Whether a JSON text has `words`, in any letter case. A number must be whole: 17 is not in 2170.
create or replace function iii._mentions(json_text text, words text) returns boolean
language sql stable parallel safe as $$
    select case when words ~ '^[0-9]+$' then json_text ~ ('(?:^|[^0-9])0*' || words || '(?:$|[^0-9])')
                -- A quote or a backslash is escaped within a string, and not between two.
                when words ~ '["\\]' then json_text ilike any (array[
                    iii._containing(words), iii._containing(left(substr(to_json(words)::text, 2), -1))])
                else json_text ilike iii._containing(words) end
$$;

-- The jobs that match every key of a filter (see Filter in db/jobs.py). It is inlined, so under
-- a custom plan the conditions of absent keys vanish.
create or replace function iii._matching(filter jsonb) returns setof iii._all_jobs
language sql stable as $$
    select * from iii._all_jobs j
    where (not filter ? 'ids'
           or id = any (array(select jsonb_array_elements_text(filter -> 'ids')::uuid)))
      and (not filter ? 'queue' or queue = filter ->> 'queue')
      and (not filter ? 'function_id' or function_id = filter ->> 'function_id')
      and (not filter ? 'function'
           or function_id collate "default" ilike iii._containing(filter ->> 'function'))
      and (not filter ? 'status' or status = filter ->> 'status' and source = case filter ->> 'status'
           when 'dead' then 'dead' when 'completed' then 'finished' when 'cancelled' then 'finished'
           else 'live' end)
      and (not filter ? 'group' or group_key = filter ->> 'group')
      and (not filter ? 'parent' or parent_id = (filter ->> 'parent')::uuid)
      and (not filter ? 'payload' or payload @> (filter -> 'payload'))
      and (not filter ? 'metadata' or metadata @> (filter -> 'metadata'))
      and (not filter ? 'enqueued_until' or enqueued_at <= (filter ->> 'enqueued_until')::timestamptz)
      and (not filter ? 'error' or strpos(last_error, filter ->> 'error') > 0)
      and (not filter ? 'until' or finished_at <= (filter ->> 'until')::timestamptz)
      and (not filter ? 'cause' or source = 'dead'
           and (select cause_id from iii.dead_letters where id = j.id) = filter ->> 'cause')
      and (not filter ? 'text'
           or iii._mentions(concat_ws(' ', payload, metadata, function_id, group_key, dedupe_key)
                                collate "default", filter ->> 'text')
           -- A receipt's start or its end. Fewer digits would match some jobs by chance.
           or filter ->> 'text' ~* '^[0-9a-f-]{8,36}$'
              and (id::text like lower(filter ->> 'text') || '%'
                   or id::text like '%' || lower(filter ->> 'text')))
$$;
