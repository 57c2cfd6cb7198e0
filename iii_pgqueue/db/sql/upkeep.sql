-- What falls due with time: expiry, retention, and jobs that were put off. Workers call these in
-- the background; see worker/upkeep.py.
--
-- Each deletes from the old end of an index. While an old snapshot holds back vacuum, a search from
-- that end would walk every entry deleted so far. So each search resumes at a time in `positions`,
-- which the worker keeps between calls. The answer is {more, positions}.

create or replace function iii._position(positions jsonb, name text) returns timestamptz
language sql stable as $$
    select coalesce(iii._moment((positions -> name)::bigint), '-infinity')
$$;

create or replace function iii._with_position(positions jsonb, name text, reached timestamptz)
returns jsonb
language sql stable as $$
    select case when reached is null then positions
                else positions || jsonb_build_object(name, iii._micros(reached)) end
$$;

-- Cancels expired jobs that no claim has reached, as in a paused queue or behind a group's head, and
-- makes those due again that were put off for a transaction that has now ended.
create or replace function iii._run_timers(positions jsonb) returns text
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
set enable_mergejoin = off set jit = off set lock_timeout = '1s' as $$
declare
    batch constant integer := 1000;
    moment constant timestamptz := clock_timestamp();
    since constant timestamptz := iii._position(positions, 'expiry');
    ids uuid[];
    reached timestamptz;
    more boolean;
    j iii._jobs;
begin
    if not pg_try_advisory_xact_lock(iii._key('upkeep', 'timers')) then
        return json_build_object('more', false, 'positions', positions);
    end if;
    select array_agg(id), max(expires_at) into ids, reached
    from (select id, expires_at from iii._jobs where expires_at between since and moment
          order by expires_at limit batch for update skip locked) due;
    if ids is not null then
        perform iii._expire(ids);
    end if;
    more := coalesce(cardinality(ids), 0) = batch;

    -- A row that we can lock has no open duplicate any more. The lock also gives us a transaction
    -- id before we read the clock, which workers' cursors rely on.
    ids := array(select job_id from iii._unstarted where put_off_at is not null
                 order by put_off_at limit batch for update skip locked);
    for j in select * from iii._jobs where id = any (ids) and run_at > moment order by seq
             for update skip locked loop
        update iii._jobs set run_at = clock_timestamp() where id = j.id returning * into j;
        perform iii._rescheduled(j);
    end loop;
    update iii._unstarted set put_off_at = null where job_id = any (ids);
    return json_build_object('more', more or cardinality(ids) = batch,
                             'positions', iii._with_position(positions, 'expiry', reached));
end $$;

-- The tables whose rows belong to the job in their `job_id`, and go when it does.
create or replace function iii._tables_of_jobs() returns text[]
language sql immutable as $$
    select '{_failures, _steps}'::text[]
$$;

-- Deletes one small batch of whatever has been kept for long enough.
create or replace function iii._purge(positions jsonb) returns text
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
set enable_mergejoin = off set jit = off set lock_timeout = '1s' as $$
declare
    batch constant integer := 2000;
    config iii.queues;
    since timestamptz;
    before timestamptz;
    reached timestamptz;
    ids uuid[];
    relation text;
    gone integer;
    more boolean := false;
begin
    if not pg_try_advisory_xact_lock(iii._key('upkeep', '')) then
        return json_build_object('more', false, 'positions', positions);
    end if;
    for config in select * from iii.queues loop
        since := iii._position(positions, 'finished ' || config.name);
        -- Hours, since a day's length depends on the session's time zone.
        before := clock_timestamp() - config.keep_completed_days * interval '24 hours';
        with expired as (
            delete from iii._finished where ctid = any (array(
                select ctid from iii._finished
                where queue = config.name and finished_at >= since and finished_at < before
                order by finished_at limit batch for update skip locked))
            returning id, finished_at)
        select array_agg(id), max(finished_at) into ids, reached from expired;
        if ids is not null then
            foreach relation in array iii._tables_of_jobs() loop
                execute format('delete from iii.%I where job_id = any ($1)', relation) using ids;
            end loop;
            positions := iii._with_position(positions, 'finished ' || config.name, reached);
            more := more or cardinality(ids) = batch;
        end if;

        since := iii._position(positions, 'starts ' || config.name);
        before := clock_timestamp() - coalesce(iii._rate_span(config.rate_limit) * 2, '0');
        with expired as (
            delete from iii._starts where ctid = any (array(
                select ctid from iii._starts where queue = config.name and at >= since and at < before
                order by at limit batch))
            returning at)
        select count(*), max(at) into gone, reached from expired;
        positions := iii._with_position(positions, 'starts ' || config.name, reached);
        more := more or gone = batch;
    end loop;

    since := iii._position(positions, 'keys');
    before := clock_timestamp();
    with expired as (
        delete from iii._dedupe where ctid = any (array(
            select ctid from iii._dedupe where expires_at >= since and expires_at < before
            order by expires_at limit batch for update skip locked))
        returning expires_at)
    select count(*), max(expires_at) into gone, reached from expired;
    return json_build_object('more', more or gone = batch,
                             'positions', iii._with_position(positions, 'keys', reached));
end $$;
