-- How jobs end.

-- Every job ends here: `ending` is completed, cancelled or dead. With a worker `w`, it raises unless
-- that worker still holds them all; without one, as for a death, the caller has locked their rows.
--
-- Returns the group heads among them, as three lists. The caller must advance those groups, or have
-- them checked.
create or replace function iii._end_jobs(
    ids uuid[], ending text, w bigint, worker_name text, results jsonb,
    out queues text[], out groups text[], out floors jsonb[]
)
language plpgsql as $$
declare
    gone record;
begin
    if ending = 'dead' then
        insert into iii.dead_letters
        select id, queue, function_id, payload, attempt, last_error, (select clock_timestamp()),
               group_key is not null
                   and exists (select from iii.queues where name = queue and on_dead_letter = 'hold'),
               group_key, dedupe_key, priority, max_attempts, seq, run_at, enqueued_at, started_at,
               parent_id, metadata, progress
        from iii._jobs where id = any (ids);
    end if;
    -- The clock is read once, and only when the statement has its locks. See _settled_time.
    with deleted as (
        delete from iii._jobs
        where id = any (ids) and (w is null or worker = w and revoked is null)
        returning id, run_at, enqueued_at, started_at, priority, attempt, queue, function_id, group_key,
                  dedupe_key, parent_id, payload, metadata, progress, last_error, due_at, group_floor
    ), finished as (
        insert into iii._finished
        select id, run_at, enqueued_at, started_at, (select clock_timestamp()), priority, attempt, queue,
               function_id, ending, worker_name, group_key, dedupe_key, parent_id, payload,
               case when results is not null then results -> id::text end,
               metadata, progress, last_error, due_at
        from deleted where ending <> 'dead'
    )
    select count(*) as jobs, count(parent_id) as children, count(dedupe_key) as keyed,
           array_agg(queue) filter (where group_key is not null) as queues,
           array_agg(group_key) filter (where group_key is not null) as groups,
           array_agg(group_floor) filter (where group_key is not null) as floors
    into gone from deleted;
    -- One test for all that is rare, since each expression is set up again in each transaction.
    if gone.jobs < cardinality(ids) or gone.children > 0 or gone.keyed > 0 then
        if gone.jobs < cardinality(ids) then
            raise exception using errcode = 'II002', message = 'the attempt has lost its claim';
        end if;
        if gone.children > 0 then
            perform iii._tell_parents(ids, ending, results);
        end if;
        if gone.keyed > 0 then
            perform iii._keyed_jobs_ended(array_agg(id), array_agg(queue), array_agg(dedupe_key))
            from iii.job_status where id = any (ids) and dedupe_key is not null;
        end if;
    end if;
    if gone.groups is not null then
        queues := gone.queues;
        groups := gone.groups;
        floors := gone.floors;
    end if;
end $$;

-- _end_jobs, for a caller that does not hold the queues' locks and so can't advance their groups.
create or replace function iii._end_jobs_unlocked(
    ids uuid[], ending text, w bigint default null, worker_name text default null,
    results jsonb default null
) returns void
language plpgsql as $$
declare
    heads record := iii._end_jobs(ids, ending, w, worker_name, results);
begin
    if heads.groups is not null then
        perform iii._check_groups_later(heads.queues, heads.groups, heads.floors);
    end if;
end $$;

-- Applies what handlers buffered. See Effects in db/effects.py.
create or replace function iii._apply_effects(effects jsonb) returns void
language plpgsql as $$
declare
    c jsonb;
    refusal jsonb;
begin
    if effects ? 'steps' then
        perform iii._add_steps(effects -> 'steps');
    end if;
    if effects ? 'final' then
        perform iii._make_failures_final(effects -> 'final');
    end if;
    if effects ? 'writes' then
        perform iii._write_keys(effects -> 'writes');
    end if;
    if effects ? 'increments' then
        perform iii._increment_keys(effects -> 'increments');
    end if;
    if effects ? 'jobs' then
        for c in select jsonb_array_elements(effects -> 'jobs') loop
            refusal := iii._add_jobs(c ->> 0, c ->> 1, c ->> 2, c ->> 3, c ->> 4, c ->> 5, c ->> 6);
            if refusal is not null then
                raise exception using errcode = 'II001', message = refusal ->> 'refused';
            end if;
        end loop;
    end if;
    if effects ? 'children' then
        perform iii._add_children(e) from jsonb_array_elements(effects -> 'children') e;
    end if;
end $$;

-- Completes one job outside an exchange: in its own transaction, or apart from its batch.
create or replace function iii._complete_job(
    w bigint, worker_name text, job uuid, results jsonb, effects jsonb
) returns void
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set jit = off as $$
begin
    perform iii._end_jobs_unlocked(array[job], 'completed', w, worker_name, results);
    if effects is not null then
        perform iii._apply_effects(effects);
    end if;
end $$;

-- Effects that are too many to wait for the attempt's end, in the job's own transaction.
create or replace function iii._apply_effects_now(effects jsonb) returns void
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set jit = off as $$
begin
    perform iii._apply_effects(effects);
end $$;
