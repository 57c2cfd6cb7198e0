-- How jobs end.

-- Every job ends here: `ending` is completed, cancelled or dead. With a worker `w`, it raises unless
-- that worker still holds them all; without one, the caller has locked their rows.
--
-- Returns the group heads among them, as three lists. The caller must advance those groups, or have
-- them checked.
create or replace function iii._end_jobs(
    ids uuid[], ending text, w bigint, worker_name text, results jsonb,
    out queues text[], out groups text[], out floors jsonb[]
)
language plpgsql as $$
declare
    moment constant timestamptz := clock_timestamp();
    ended integer;
begin
    with gone as (
        delete from iii._jobs
        where id = any (ids) and (w is null or worker = w and revoked is null)
        returning *
    ), finished as (
        insert into iii._finished
        select id, run_at, enqueued_at, started_at, moment, priority, attempt, queue, function_id,
               ending, worker_name, group_key, dedupe_key, parent_id, payload,
               case when results is not null then results -> id::text end,
               metadata, progress, last_error
        from gone where ending <> 'dead'
    ), dead as (
        insert into iii.dead_letters
        select id, queue, function_id, payload, attempt, last_error, moment,
               group_key is not null
                   and exists (select from iii.queues where name = queue and on_dead_letter = 'hold'),
               group_key, dedupe_key, priority, max_attempts, seq, run_at, enqueued_at, started_at,
               parent_id, metadata, progress
        from gone where ending = 'dead'
    )
    select count(*),
           array_agg(queue) filter (where group_key is not null),
           array_agg(group_key) filter (where group_key is not null),
           array_agg(group_floor) filter (where group_key is not null)
    into ended, queues, groups, floors from gone;
    if ended < cardinality(ids) then
        raise exception using errcode = 'II002', message = 'the attempt has lost its claim';
    end if;
    if ending = 'dead' then
        perform iii._call_dead_letter_function(id) from unnest(ids) id;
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

create or replace function iii._call_dead_letter_function(job uuid) returns void
language plpgsql as $$
begin
    -- A dead-letter function that dies is not told of itself, or it would loop.
    perform iii._add_jobs('default', dead_letter_function, iii._uuid7()::text, iii._job(job::text),
                          job::text, null, '{"group": ""}')
    from iii.dead_letters join iii.queues on name = queue
    where id = job and dead_letter_function <> function_id;
end $$;

-- Applies what handlers buffered. See Effects in db/effects.py.
create or replace function iii._apply_effects(effects jsonb) returns void
language plpgsql as $$
declare
    c jsonb;
    refusal jsonb;
begin
    if effects ? 'writes' then
        perform iii._write_keys(effects -> 'writes');
    end if;
    for c in select jsonb_array_elements(effects -> 'jobs') loop
        refusal := iii._add_jobs(c ->> 0, c ->> 1, c ->> 2, c ->> 3, c ->> 4, c ->> 5, c ->> 6);
        if refusal is not null then
            raise exception using errcode = 'II001', message = refusal ->> 'refused';
        end if;
    end loop;
end $$;

-- Completes one job outside an exchange: in its own transaction, or apart from its batch.
create or replace function iii._complete_job(
    w bigint, worker_name text, job uuid, results jsonb, effects jsonb, lock_timeout_ms integer
) returns void
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set jit = off as $$
begin
    if lock_timeout_ms is not null then
        perform set_config('lock_timeout', lock_timeout_ms::text, true);
    end if;
    perform iii._end_jobs_unlocked(array[job], 'completed', w, worker_name, results);
    if effects is not null then
        perform iii._apply_effects(effects);
    end if;
end $$;
