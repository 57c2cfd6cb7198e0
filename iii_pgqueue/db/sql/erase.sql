-- Erasure. A job's row stays, with its times and its status, and loses what the application put there.
--
-- Its `last_error` becomes "erased", and that of a parent that lost something starts with that word.
-- On a running job, this is how _spend_attempt knows not to record what the handler says.

-- Whether a job was enqueued by _report_death, and so has its parent's record as its payload.
create or replace function iii._is_death_report(parent uuid, payload jsonb) returns boolean
language sql immutable parallel safe as $$
    select parent is not null and payload ->> 'id' = parent::text and payload ? 'last_error'
$$;

create or replace function iii._death_reports(ids uuid[]) returns uuid[]
language plpgsql as $$
begin
    return array(select id from iii._all_jobs
                 where parent_id = any (ids) and iii._is_death_report(parent_id, payload));
end $$;

-- The strings and numbers within a value.
create or replace function iii._scalars(value jsonb) returns setof text
language sql immutable as $$
    select s #>> '{}'
    from jsonb_path_query(value, 'strict $.** ? (@.type() == "number" || @.type() == "string" && @ != "")') s
$$;

-- Whether a value repeats any of `parts`. Null stands for too many to compare, and then it may.
create or replace function iii._repeats(value jsonb, parts text[]) returns boolean
language sql stable as $$
    select value is not null and value <> 'null' and (parts is null or exists (
        select from (select value::text offset 0) v (whole), unnest(parts) part
        where iii._mentions(whole collate "default", part)))
$$;

-- What a parent could have copied from these jobs, for _repeats.
create or replace function iii._parts_of(ids uuid[]) returns text[]
language plpgsql as $$
declare
    most constant integer := 1000;
    parts constant text[] := array(
        select distinct part
        from (select jsonb_build_array(payload, metadata, progress), result, last_error
              from iii._all_jobs where id = any (ids)
              union all
              select null, result, error from iii._children where child_id = any (ids)
             ) j (given, result, error),
             lateral (select iii._scalars(jsonb_build_array(
                 given, result, regexp_replace(split_part(error, e'\n', 1), '^\w+: ', ''),
                 -- Its keys may be the data.
                 case when jsonb_typeof(result) = 'object' and result <> '{}' then result::text end
             ))) p (part)
        limit most + 1);
begin
    return case when cardinality(parts) <= most then parts end;
end $$;

-- Cancels these jobs, be they waiting, running or dead, and locks those that have yet to stop.
create or replace function iii._stop_jobs(ids uuid[]) returns void
language plpgsql as $$
begin
    -- Meanwhile a job may die, or be redriven.
    while exists (select from iii._jobs where id = any (ids) and revoked is distinct from 'cancelled')
          or exists (select from iii.dead_letters where id = any (ids)) loop
        perform iii._restore_dead(jsonb_build_object('ids', array(
            select id from iii.dead_letters where id = any (ids))), 'discard', null);
        perform iii._cancel_jobs(ids, true);
    end loop;
    perform from iii._jobs where id = any (ids) order by id for update;
end $$;

create or replace function iii._erase_errors(ids uuid[]) returns void
language plpgsql as $$
begin
    update iii._jobs set last_error = null where id = any (ids) and last_error not like 'erased%';
    update iii.dead_letters set last_error = 'its error was erased' where id = any (ids);
    update iii._finished set last_error = null where id = any (ids) and last_error not like 'erased%';
    update iii._failures set error = 'erased' where job_id = any (ids) and error <> 'erased';
    update iii._reruns set detail = null where job_id = any (ids) and detail is not null;
    update iii._children set error = 'erased' where child_id = any (ids) and error <> 'erased';
    update iii._audit set detail = detail - '{last_error,signal}'::text[]
    where job_id = any (ids) and detail ?| '{last_error,signal}';
end $$;

-- Goes up from erased jobs through those that awaited them. Each loses its errors, and any value
-- that repeats one of `parts`. One that could not run again without them is cancelled. Returns how
-- many were.
create or replace function iii._erase_from_parents(ids uuid[], parts text[]) returns integer
language plpgsql as $$
declare
    note constant text := 'erased: a job that it awaited';
    erased constant uuid[] := ids;
    lost uuid[] := ids;  -- those of `ids` that have no result to give
    parents uuid[];
    needy uuid[];
    reports uuid[];
    cancelled integer := 0;
begin
    loop
        parents := array(select job_id from iii._children where child_id = any (ids)
                         except select unnest(erased));
        exit when parents = '{}';
        -- So that none starts, and reads what is about to go, until we commit.
        perform from iii._jobs where id = any (parents) order by id for update;
        needy := array(
            select id from iii._all_jobs where id = any (parents) and source <> 'finished'
              and (id in (select job_id from iii._children where child_id = any (lost) and not final)
                   or status = 'running'  -- it may have the values in its memory
                   or exists (select from iii._steps where job_id = id
                              and (iii._repeats(value, parts) or iii._repeats(error, parts)))));
        perform iii._stop_jobs(needy);
        cancelled := cancelled + cardinality(needy);

        reports := iii._death_reports(parents);
        perform iii._erase_errors(parents || reports);
        update iii._jobs set last_error = note where id = any (needy);
        update iii._jobs set progress = null where id = any (parents) and iii._repeats(progress, parts);
        update iii.dead_letters set progress = null
        where id = any (parents) and iii._repeats(progress, parts);
        update iii._finished set progress = null where id = any (parents) and iii._repeats(progress, parts);
        with changed as (
            update iii._finished set result = null, last_error = note
            where id = any (parents) and (id = any (needy) or iii._repeats(result, parts)) returning id
        ), copies as (
            update iii._children set result = null
            where child_id = any (parents) and iii._repeats(result, parts) returning child_id)
        select needy || array(select id from changed union select child_id from copies) into lost;
        update iii._steps set value = null where job_id = any (parents) and iii._repeats(value, parts);
        update iii._steps set error = '{"summary": "erased"}'
        where job_id = any (parents) and iii._repeats(error, parts);

        update iii._jobs set payload = payload || '{"last_error": "erased", "progress": null}'
        where id = any (reports);
        update iii.dead_letters set payload = payload || '{"last_error": "erased", "progress": null}'
        where id = any (reports);
        update iii._finished set payload = payload || '{"last_error": "erased", "progress": null}'
        where id = any (reports);
        update iii._finished set result = null, last_error = note
        where id = any (reports) and iii._repeats(result, parts);
        ids := parents;
    end loop;
    return cancelled;
end $$;

-- Removes the keys of those of these groups that have no job left. Workers wait for the rows that
-- this deletes, so unless we `commit_at_once`, a queue that has workers is left to them: the checks
-- that cancelling its jobs made have them do the same.
create or replace function iii._forget_groups(queues text[], groups text[], commit_at_once boolean)
returns void
language plpgsql as $$
declare
    part record;
begin
    for part in select q, array_agg(g) as keys from unnest(queues, groups) u (q, g)
                group by q order by q collate "C" loop
        -- Starts that were also those of other jobs must go on counting.
        delete from iii._group_starts
        where queue = part.q and group_key = any (part.keys)
          and not exists (select from iii._jobs j
                          where j.queue = part.q and j.group_key = _group_starts.group_key
                            and j.last_error is distinct from 'erased')
          and group_key not in (
              select group_key from iii._all_jobs
              where queue = part.q and source <> 'live' and group_key = any (part.keys)
                and finished_at >= (select min(at) from iii._group_starts where queue = part.q));
        continue when not commit_at_once
                      and exists (select from iii._live_workers w where part.q = any (w.queues));
        perform pg_advisory_xact_lock(iii._key('queue', part.q));
        with unused as (
            select g from unnest(part.keys) g
            where not exists (select from iii._jobs where queue = part.q and group_key = g)
        ), checks as (
            delete from iii._group_checks where queue = part.q and group_key in (select g from unused))
        delete from iii._groups where queue = part.q and group_key in (select g from unused);
    end loop;
end $$;

-- The jobs that an erasure is asked for. A report of a death may outlive the job that it is about.
create or replace function iii._to_erase(filter jsonb) returns uuid[]
language plpgsql stable set plan_cache_mode = force_custom_plan set jit = off as $$
declare
    record constant jsonb := (
        select jsonb_object_agg(case key when 'group' then 'group_key' else key end, value)
        from jsonb_each(filter - '{ids,enqueued_until}'::text[]));
begin
    if not filter ?| '{ids,payload,metadata,group}' then
        raise exception using errcode = 'II001',
            message = 'say which jobs to erase: by receipts, payload, metadata or group';
    elsif filter ? 'queue' and not exists (select from iii._deleted_queues where name = filter ->> 'queue')
    then
        perform iii._require_queue(filter ->> 'queue');
    end if;
    if record is null then
        -- Of a job that has expired, others may still hold copies.
        return array(
            select job from (select distinct jsonb_array_elements_text(filter -> 'ids')::uuid) u (job)
            where iii._job_exists(job) or exists (select from iii._children where child_id = job)
               or exists (select from iii._audit where job_id = job)
            union
            select parent_id from iii._all_jobs
            where parent_id = any (array(select jsonb_array_elements_text(filter -> 'ids')::uuid))
              and iii._is_death_report(parent_id, payload));
    end if;
    return array(
        select id from iii._matching(filter)
        union
        select parent_id
        from iii._matching(filter - '{ids,payload,metadata,group,queue,function_id}'::text[])
        where iii._is_death_report(parent_id, payload) and payload @> record
          and (not filter ? 'ids' or filter -> 'ids' ? parent_id::text));
end $$;

-- [how many jobs an erasure would be asked for, the time].
create or replace function iii._count_to_erase(filter jsonb) returns text
language plpgsql stable as $$
begin
    return json_build_array(cardinality(iii._to_erase(filter)), statement_timestamp());
end $$;

-- Erases the jobs that match, with the children that they awaited and the reports of their deaths.
-- `caller` is the job that asks, if one does. Returns how many matched.
create or replace function iii._erase(filter jsonb, caller uuid, commit_at_once boolean, actor text)
returns text
language plpgsql set plan_cache_mode = force_custom_plan set jit = off as $$
declare
    -- Cancelling the caller would roll the erasure back.
    spared constant uuid[] := array(
        with recursive chain (id) as (
            select caller union all select job_id from chain join iii._children on child_id = id)
        select id from chain where id is not null);
    matched constant uuid[] := array(select unnest(iii._to_erase(filter)) except select unnest(spared));
    ids uuid[] := '{}';
    added uuid[] := matched;
    queues text[];
    groups text[];
    parents integer;
    words text[];
begin
    -- A job is stopped before we look for its relatives, since until then it may get more.
    while added <> '{}' loop
        perform iii._stop_jobs(added);
        ids := ids || added;
        added := array(select child_id from iii._children where job_id = any (added)
                       union select unnest(iii._death_reports(added))
                       except select unnest(ids || spared));
    end loop;
    parents := iii._erase_from_parents(ids, iii._parts_of(ids));
    if exists (select from iii._jobs where id = caller and revoked = 'cancelled') then
        raise exception using errcode = 'II001', message =
            'this erasure would cancel the job that asks for it, which awaited one of those jobs: '
            'erase them from another job';
    end if;

    select array_agg(queue), array_agg(group_key) into queues, groups
    from (select distinct queue, group_key from iii._all_jobs where id = any (ids) and group_key <> '') g;
    perform iii._erase_errors(ids);
    -- A running job holds its group until its handler has stopped. Then _spend_attempt drops the key.
    update iii._jobs
    set payload = 'null', metadata = null, progress = null, dedupe_key = null, last_error = 'erased',
        wait_step = null
    where id = any (ids);
    update iii._finished
    set payload = 'null', metadata = null, progress = null, dedupe_key = null, last_error = 'erased',
        result = null, group_key = null
    where id = any (ids);
    update iii._children set result = null where child_id = any (ids) and result is not null;
    -- Steps' and signals' names may be made of values, so these rows go whole.
    delete from iii._children where job_id = any (ids);
    delete from iii._steps where job_id = any (ids);
    delete from iii._signals where job_id = any (ids);
    delete from iii._wait_checks where job_id = any (ids) and step is not null;
    delete from iii._dedupe where job_id = any (ids);
    delete from iii._group_snoozes where job_id = any (ids);

    -- The log outlives jobs, and then only an error's words can say what it was about.
    words := array(select iii._scalars(jsonb_build_array(
        filter -> 'payload', filter -> 'metadata', filter -> 'group')));
    update iii._audit set detail = detail - 'last_error'
    where words <> '{}' and detail ? 'last_error'
      and iii._repeats(detail -> 'last_error', words) and not iii._job_exists(job_id);

    insert into iii._audit (actor, action, queue, detail)
    values (actor, 'erase', filter ->> 'queue', jsonb_strip_nulls(jsonb_build_object(
        'jobs', cardinality(matched), 'related', nullif(cardinality(ids) - cardinality(matched), 0),
        'parents_cancelled', nullif(parents, 0))));
    perform iii._forget_groups(queues, groups, commit_at_once);
    return cardinality(matched);
end $$;
