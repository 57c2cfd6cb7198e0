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
    select '{_failures, _reruns, _steps, _children, _signals}'::text[]
$$;

-- Deletes a batch of a queue's finished jobs from before a time. `reached` is null if none went.
create or replace function iii._purge_finished(
    q text, since timestamptz, before timestamptz, batch integer,
    out more boolean, out reached timestamptz
)
language plpgsql as $$
declare
    most_rows constant integer := 50 * batch;
    ids uuid[];
    relation text;
    gone integer;
begin
    select array_agg(id), max(finished_at), count(*) = batch into ids, reached, more
    from (select id, finished_at from iii._finished
          where queue = q and finished_at >= since and finished_at < before
          order by finished_at limit batch for update skip locked) expired;
    if ids is null then
        return;
    end if;
    -- One job may have a million children. It stays until a call has deleted the last of its rows.
    foreach relation in array iii._tables_of_jobs() loop
        execute format('delete from iii.%1$I where ctid = any (array('
                       'select ctid from iii.%1$I where job_id = any ($1) limit $2))', relation)
        using ids, most_rows;
        get diagnostics gone = row_count;
        if gone = most_rows then
            more := true;
            reached := null;
            return;
        end if;
    end loop;
    delete from iii._finished where id = any (ids);
end $$;

-- The same for any table with an index on its queue and a time.
create or replace function iii._purge_rows(
    relation text, time_column text, q text, since timestamptz, before timestamptz, batch integer,
    out more boolean, out reached timestamptz
)
language plpgsql as $$
begin
    execute format(
        'with expired as (delete from iii.%1$I where ctid = any (array('
        '    select ctid from iii.%1$I where queue = $1 and %2$I >= $2 and %2$I < $3 order by %2$I limit $4'
        ')) returning %2$I) select count(*) = $4, max(%2$I) from expired', relation, time_column)
    into more, reached using q, since, before, batch;
end $$;

-- Deletes one small batch of whatever has been kept for long enough, and is in the figures.
create or replace function iii._purge(positions jsonb) returns text
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
set enable_mergejoin = off set jit = off set lock_timeout = '1s' as $$
declare
    batch constant integer := 2000;
    moment constant timestamptz := clock_timestamp();
    part record;
    done record;
    since timestamptz;
    more boolean := false;
begin
    if not pg_try_advisory_xact_lock(iii._key('upkeep', '')) then
        return json_build_object('more', false, 'positions', positions);
    end if;
    more := iii._count_attempts();
    -- Most queues have nothing to delete, and one statement finds those that do.
    for part in
        select name, relation, time_column, relation || ' ' || name as key, f.since, before
        from iii._queues_with_history config, lateral (values
            -- Hours, since a day's length depends on the session's time zone.
            ('_finished', 'finished_at', case when keep_completed_days is not null then
                least(moment - keep_completed_days * interval '24 hours',
                      counted_until + interval '1 microsecond') end),
            ('_starts', 'at', moment - coalesce(iii._rate_span(rate_limit) * 2, '0')),
            ('_group_starts', 'at', moment - coalesce(iii._rate_span(group_rate_limit) * 2, '0')),
            ('_group_snoozes', 'until', moment)
        ) kept (relation, time_column, before),
        lateral (select iii._position(positions, relation || ' ' || name)) f (since)
        where case relation
            when '_finished' then (select true from iii._finished where queue = name
                                     and finished_at >= f.since and finished_at < before limit 1)
            when '_starts' then (select true from iii._starts
                                 where queue = name and at >= f.since and at < before limit 1)
            when '_group_starts' then (select true from iii._group_starts where queue = name
                                         and at >= f.since and at < before order by at limit 1)
            else (select true from iii._group_snoozes where queue = name
                    and until >= f.since and until < before order by until limit 1) end
    loop
        if part.relation = '_finished' then
            done := iii._purge_finished(part.name, part.since, part.before, batch);
        else
            done := iii._purge_rows(part.relation, part.time_column, part.name, part.since,
                                    part.before, batch);
        end if;
        positions := iii._with_position(positions, part.key, done.reached);
        more := more or done.more;
    end loop;

    since := iii._position(positions, 'keys');
    with expired as (
        delete from iii._dedupe where ctid = any (array(
            select ctid from iii._dedupe where expires_at >= since and expires_at < moment
            order by expires_at limit batch for update skip locked))
        returning expires_at)
    select count(*) = batch as more, max(expires_at) as reached into done from expired;
    return json_build_object('more', more or done.more,
                             'positions', iii._with_position(positions, 'keys', done.reached));
end $$;
