-- The key-value state. Values travel as JSON text, and null means that the key is absent.

-- `keys` is [[scope, key], ...]. One line each; an empty line for an absent key.
create or replace function iii._state_get(keys text) returns text
language plpgsql stable set plan_cache_mode = force_generic_plan set enable_seqscan = off
set jit = off as $$
begin
    return array_to_string(array(
        select (select value::text from iii.state where scope = k ->> 0 and key = k ->> 1)
        from jsonb_array_elements(keys::jsonb) k), e'\n', '');
end $$;

-- Reads a key and holds it, present or not, until the transaction ends.
create or replace function iii._state_lock(s text, k text) returns text
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    held text;
begin
    loop
        select value::text into held from iii.state where scope = s and key = k for update;
        exit when found;
        -- Writers wait on an uncommitted index entry even after its row is deleted.
        insert into iii.state (scope, key, value) values (s, k, 'null') on conflict do nothing;
        if found then
            delete from iii.state where scope = s and key = k;
            exit;
        end if;
    end loop;
    return held;
end $$;

-- `list` is [[scope, key, job, value], ...] with no key twice; no value means delete.
-- The client sorts them, so that two batches can't deadlock over their sets.
create or replace function iii._write_keys(list jsonb) returns void
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off
set jit = off as $$
declare
    written bigint;
    w jsonb;
begin
    insert into iii.state (scope, key, job_id, value)
    select e ->> 0, e ->> 1, (e ->> 2)::uuid, e -> 3
    from jsonb_array_elements(list) e where jsonb_array_length(e) = 4
    on conflict (scope, key) do update
    set value = excluded.value, job_id = excluded.job_id, updated_at = excluded.updated_at;
    get diagnostics written = row_count;
    if written < jsonb_array_length(list) then
        for w in select e from jsonb_array_elements(list) e where jsonb_array_length(e) = 3 loop
            -- The lock makes a delete wait for whoever holds an absent key.
            perform iii._state_lock(w ->> 0, w ->> 1);
            delete from iii.state where scope = w ->> 0 and key = w ->> 1;
        end loop;
    end if;
end $$;

create or replace function iii._state_write(writes text) returns void
language sql as $$
    select iii._write_keys(writes::jsonb)
$$;

-- Writes only if the key still has the value that was read, so that a read-modify-write is atomic
-- even on a connection in autocommit.
create or replace function iii._state_swap(s text, k text, expected text, writes text) returns text
language plpgsql as $$
begin
    if iii._state_lock(s, k) is distinct from expected then
        return null;
    end if;
    perform iii._write_keys(writes::jsonb);
    return 'swapped';
end $$;

create or replace function iii._state_list(s text) returns text
language sql stable as $$
    select coalesce(json_agg(value order by key), '[]')::text from iii.state where scope = s
$$;

-- One index probe per scope, however many keys it has.
create or replace function iii._state_scopes() returns text
language sql stable as $$
    with recursive scopes (name) as (
        select min(scope) from iii.state
        union all
        select (select min(scope) from iii.state where scope > name) from scopes
        where name is not null)
    select coalesce(json_agg(name), '[]')::text from scopes where name is not null
$$;

-- `value` with `by` added to the number at `path`. What is missing counts as 0.
create or replace function iii._added(value jsonb, path text[], by numeric, what text) returns jsonb
language plpgsql immutable as $$
declare
    wanted constant text := case when path = '{}' then 'number' else 'object' end;
begin
    value := nullif(value, 'null');
    if jsonb_typeof(value) <> wanted then
        raise exception using errcode = 'II001', message = format(
            'can''t increment state key %s: where it needs a JSON %s, it has a JSON %s',
            what, wanted, jsonb_typeof(value));
    elsif path = '{}' then
        return to_jsonb(coalesce(value::numeric, 0) + by);
    end if;
    return coalesce(value, '{}')
        || jsonb_build_object(path[1], iii._added(value -> path[1], path[2:], by, what));
end $$;

-- `list` is [[scope, key, job, path, by], ...], sorted as for _write_keys.
create or replace function iii._increment_keys(list jsonb) returns void
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    e jsonb;
    path text[];
    what text;
begin
    for e in select jsonb_array_elements(list) loop
        path := array(select jsonb_array_elements_text(e -> 3));
        what := concat(e -> 0, ' ', e -> 1);
        insert into iii.state as s (scope, key, job_id, value)
        values (e ->> 0, e ->> 1, (e ->> 2)::uuid, iii._added(null, path, (e -> 4)::numeric, what))
        on conflict (scope, key) do update
        set value = iii._added(s.value, path, (e -> 4)::numeric, what), job_id = excluded.job_id,
            updated_at = excluded.updated_at;
    end loop;
end $$;
