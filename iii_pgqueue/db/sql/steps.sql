-- Recording and reading a job's steps. waits.sql has what ends the steps that wait.

-- `steps` are from StepRecord in db/steps.py. A plain insert, so that a call that is sent again
-- after its answer was lost fails, and can't repeat the step's effects.
create or replace function iii._add_steps(steps jsonb) returns void
language plpgsql as $$
declare
    moment constant timestamptz := clock_timestamp();
begin
    insert into iii._steps (job_id, name, occurrence, kind, value, error, final, started_at, deadline,
                            finished_at, total, completed, dead, cancelled)
    select (s ->> 'job')::uuid, s ->> 'name', coalesce((s -> 'occurrence')::integer, 1),
           coalesce(s ->> 'kind', 'once'), s -> 'value', s -> 'error', s ? 'error',
           case when s ? 'kind' then moment end,
           coalesce((s ->> 'until')::timestamptz,
                    moment + make_interval(secs => (s -> 'seconds')::float8)),
           case when not s ? 'kind' or total = 0 then moment end,
           total, total * 0, total * 0, total * 0
    from jsonb_array_elements(steps) s, lateral (select (s -> 'total')::integer) t (total);
end $$;

-- The handler has gone on past these failed waits, so they can no longer turn out otherwise: nor can
-- the jobs that their children died of.
create or replace function iii._make_failures_final(steps jsonb) returns void
language plpgsql as $$
declare
    s jsonb;
    failed uuid[];
begin
    for s in select jsonb_array_elements(steps) loop
        -- The dead letters first, since a redrive locks in that order.
        failed := array(select child_id from iii._children
                        where job_id = (s ->> 'job')::uuid and step = s ->> 'name' and status <> 'completed');
        perform from iii.dead_letters
        where id = any (failed || iii._awaited_descendants(failed, '{dead, cancelled}'))
        order by id for update;
        update iii._steps set final = true
        where job_id = (s ->> 'job')::uuid and name = s ->> 'name'
          and occurrence = (s -> 'occurrence')::integer;
        with marked as (
            update iii._children set final = true
            where job_id = (s ->> 'job')::uuid and step = s ->> 'name' and status <> 'completed'
            returning child_id)
        select coalesce(array_agg(child_id), '{}') into failed from marked;
        if cardinality(failed) <> (s -> 'failed_children')::integer then
            raise exception using errcode = 'II002',
                message = 'a child was redriven after the handler had seen it fail';
        end if;
        update iii.dead_letters set final = true, holds_group = false
        where id = any (failed || iii._awaited_descendants(failed, '{dead, cancelled}'));
    end loop;
end $$;

-- Commits steps and their effects, for any of a worker's attempts: all of them, or it raises.
-- `claims` is {job: when its attempt began}.
create or replace function iii._commit_steps(
    w bigint, claims jsonb, effects jsonb, lock_timeout_ms integer
) returns void
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set jit = off set lock_timeout = 0 as $$
declare
    ids constant uuid[] := array(select jsonb_object_keys(claims));
    held integer;
begin
    if lock_timeout_ms is not null then
        perform set_config('lock_timeout', lock_timeout_ms::text, true);
    end if;
    if lock_timeout_ms > 20 then  -- it is one job's, and has met a lock before
        perform iii._mark_recording(w, ids[1]);
    end if;
    update iii._jobs set has_steps = true
    where id = any (ids) and worker = w and revoked is null
      and started_at = iii._moment((claims -> id::text)::bigint);
    get diagnostics held = row_count;
    if held < cardinality(ids) then
        raise exception using errcode = 'II002', message = 'the attempt has lost its claim';
    end if;
    perform iii._apply_effects(effects);
end $$;

-- A job's steps, oldest first; see RecordedStep in db/steps.py. Past 8 MiB the values are left out,
-- and are then asked for by name. Values are JSON text within the JSON.
create or replace function iii._read_steps(job uuid, only_name text, only_occurrence integer)
returns text
language plpgsql stable set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set jit = off as $$
begin
    return to_json(array(
        select json_build_object(
            'name', name, 'occurrence', occurrence, 'kind', kind, 'error', error, 'final', final,
            'total', total, 'left_out', size > 8388608,
            'over', finished_at is not null or kind = 'sleep' and deadline <= clock_timestamp(),
            'value', case when size <= 8388608 then value end,
            'child', case when size <= 8388608 then child end)
        from (select *, sum(coalesce(length(value), length(child::text), 0))
                        over (order by at, name, occurrence) as size
              from (select name, occurrence, kind, error, final, total, finished_at, deadline,
                           coalesce(started_at, finished_at) as at, value::text,
                           (select iii._child_json(c) from iii._children c
                            where kind = 'call' and c.job_id = job and step = name limit 1) as child
                    -- Two searches, since one plan for both would read every step to find one.
                    from (select * from iii._steps where job_id = job and only_name is null
                          union all
                          select * from iii._steps
                          where job_id = job and name = only_name and occurrence = only_occurrence) wanted
                   ) steps) sized
        order by at, name, occurrence));
end $$;

-- See Child in db/steps.py.
create or replace function iii._child_json(c iii._children) returns json
language sql immutable as $$
    select json_build_array(c.child_id, c.function_id, c.status, c.result::text, c.error)
$$;

-- A step's children in order, from `first` on: up to 10,000 of them, or about 8 MiB.
create or replace function iii._read_children(job uuid, step_name text, first integer) returns text
language plpgsql stable set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set enable_sort = off set jit = off as $$
declare
    page text[] := '{}';
    size bigint := 0;
    child text;
    place integer;
begin
    for child, place in select iii._child_json(c), position from iii._children c
                 where job_id = job and step = step_name and position between first and first + 9999
                 order by position loop
        -- Past a row that was deleted by hand, each result would take another child's place.
        exit when place <> first + cardinality(page);
        page := page || child;
        size := size + octet_length(child);
        exit when size > 8388608;
    end loop;
    return '[' || array_to_string(page, ',') || ']';
end $$;

-- How the children that a job has called or gathered stand. Null if it has had none.
create or replace function iii._awaited(job uuid, q text) returns jsonb
language sql stable as $$
    select jsonb_build_object('total', sum(total), 'completed', sum(completed), 'dead', sum(dead),
                              'cancelled', sum(cancelled))
    from (select total, completed, dead, cancelled from iii._steps
          where job_id = job and total is not null
          union all
          select 0, completed, dead, cancelled from iii._wait_checks
          where queue = q and job_id = job and step is not null
            and exists (select from iii._steps where job_id = job and total is not null)) counts
    having count(*) > 0
$$;
