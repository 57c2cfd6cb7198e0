-- Claiming one queue's jobs for a worker. All of it runs under that queue's advisory lock.

-- The most text that one round of a claim may take. No round begins once the claim has half as much.
create or replace function iii._claim_bytes() returns integer
language sql immutable as $$
    select 8 * 1048576
$$;

-- About the most text that a value can make, without reading it. Compression gains at most 255
-- times, and no value is over 1 MiB. It is plpgsql so that no query pays to set it up unused.
create or replace function iii._text_bound(value jsonb) returns integer
language plpgsql stable strict as $$
begin
    return case when pg_column_compression(value) is null then pg_column_size(value)
                else least(pg_column_size(value), 4096) * 256 end;
end $$;

create or replace function iii._size_bound(payload jsonb, metadata jsonb, progress jsonb) returns integer
language sql stable as $$
    select case when pg_column_compression(payload) is null then pg_column_size(payload)
                else iii._text_bound(payload) end
         + coalesce(iii._text_bound(metadata), 0) + coalesce(iii._text_bound(progress), 0)
$$;

-- The worker's positions, highest priority first, each moved back to any earlier arrival.
create or replace function iii._merge_positions(want jsonb, arrivals jsonb) returns jsonb
language plpgsql as $$
begin
    return (select jsonb_agg(l)
            from (select distinct on (l -> 0) l from jsonb_array_elements((want -> 'positions') || arrivals) l
                  where (l -> 0)::integer >= (want -> 'lowest_priority')::integer
                  order by l -> 0 desc, l) merged);
end $$;

-- Starts up to `slots` due jobs, looking only past the worker's cursor (see worker/cursor.py).
-- Its `positions` are [[priority, run_at, seq], ...], where each priority's backlog resumes. Whatever
-- became due from `since` on is new to the worker: `arrivals` reports it in the same form, and
-- `skipped` where it passed locked jobs. `last` is where it stopped, unless it ran out of jobs.
create or replace function iii._start_due_jobs(
    config iii.queues, me iii._workers, slots integer, want jsonb, moment timestamptz,
    out lines text, out got integer, out last json, out arrivals jsonb, out skipped jsonb
)
language plpgsql as $$
declare
    q constant text := config.name;
    since constant timestamptz := iii._moment((want -> 'since')::bigint);
    positions jsonb := want -> 'positions';
    resume_at jsonb;
    n integer := slots;
    rounds integer := 0;
    due record;
begin
    lines := '';
    got := 0;
    -- A probe first: merely starting an aggregate costs more than that.
    perform from iii._jobs
    where queue = q and stage > 'returned' and priority <> 0 and run_at between since and moment
    limit 1;
    if found then
        select jsonb_agg(jsonb_build_array(priority, iii._micros(first), 0)) into arrivals
        from (select priority, min(run_at) from iii._jobs
              where queue = q and stage > 'returned' and priority <> 0
                and run_at between since and moment and worker is null
              group by priority) a (priority, first);
        if arrivals is not null then
            positions := iii._merge_positions(want, arrivals);
        end if;
    end if;

    for i in 0 .. jsonb_array_length(positions) - 1 loop
        resume_at := positions -> i;
        loop
            select *, array(select ctid from iii._jobs
                            where ctid = any (seen) and worker is null and stage >= 'ready' and run_at <= moment
                            for update skip locked) as row_ids
            into due
            from (select array_agg(ctid) as seen, array_agg(seq) as seqs, max(run_at) as run_at,
                         sum(size) as bytes, bool_or(keyed) as keyed, bool_or(doubtful) as doubtful
                  from (select ctid, run_at, seq, iii._size_bound(payload, metadata, progress) as size,
                               dedupe_key is not null or expires_at is not null as keyed,
                               config.type = 'fifo'
                                   and (group_floor is null or config.group_rate_limit is not null) as doubtful
                        from iii._jobs
                        where queue = q and stage = 'ready' and priority = (resume_at -> 0)::integer
                          and (run_at, seq) > (iii._moment((resume_at -> 1)::bigint), (resume_at -> 2)::bigint)
                          and run_at <= moment
                          and worker is null and crashes < 2 and function_id = any (me.functions)
                        order by run_at, seq limit n) front) batch;
            exit when due.seen is null;
            -- One test for all that is rare, since each expression is set up again in each transaction.
            if due.keyed or due.doubtful or due.bytes > iii._claim_bytes()
               or cardinality(due.row_ids) < cardinality(due.seen) then
                if due.bytes > iii._claim_bytes() and n > 1 then
                    n := greatest(cardinality(due.seen) * iii._claim_bytes()::bigint / due.bytes, 1);
                    continue;
                elsif cardinality(due.row_ids) < cardinality(due.seen) then
                    skipped := coalesce(skipped, '[]') || jsonb_build_array(resume_at);
                end if;
                if due.doubtful then
                    due.row_ids := iii._heads_that_may_start(config, due.row_ids, moment);
                end if;
                if due.keyed then
                    due.row_ids := iii._confirm_starts(due.row_ids);
                end if;
            end if;
            if due.row_ids <> '{}' then
                lines := lines || iii._start_jobs(config, me, due.row_ids, moment);
                got := got + cardinality(due.row_ids);
            end if;
            exit when cardinality(due.seen) < n and octet_length(lines) <= iii._claim_bytes() / 2;

            resume_at := jsonb_build_array(resume_at -> 0, iii._micros(due.run_at),
                                           due.seqs[cardinality(due.seqs)]);
            -- Slots may be left because jobs were locked, put off or large.
            rounds := rounds + 1;
            if got = slots or octet_length(lines) > iii._claim_bytes() / 2 or rounds = 32 then
                last := resume_at;
                return;
            end if;
            n := least(n, slots - got);
        end loop;
        n := least(n, slots - got);
    end loop;
end $$;

-- A suspect is a job that was in two processes that died. It goes to a process that runs no other.
create or replace function iii._start_suspect(config iii.queues, me iii._workers, moment timestamptz)
returns text
language plpgsql as $$
declare
    row_ids tid[];
begin
    loop
        row_ids := array(
            select ctid from iii._jobs
            where queue = config.name and crashes >= 2 and run_at <= moment and stage > 'returned'
              and worker is null and function_id = any (me.functions)
            order by run_at limit 1 for update skip locked);
        if row_ids = '{}' then
            return '';
        elsif iii._put_off_held(config, row_ids, moment) <> '{}' then
            return iii._start_jobs(config, me, row_ids, moment);
        end if;
    end loop;
end $$;

-- When the first job that is not due yet will be.
create or replace function iii._next_due(q text, moment timestamptz) returns timestamptz
language plpgsql as $$
begin
    return least(
        (select run_at from iii._jobs
         where queue = q and stage = 'ready' and priority = 0 and run_at > moment
         order by run_at limit 1),
        (select run_at from iii._jobs
         where queue = q and stage > 'returned' and priority <> 0 and run_at > moment
         order by run_at limit 1));
end $$;

-- Gives the locked rows to the worker. Returns a line for each; see ClaimedJob in db/exchange.py.
create or replace function iii._start_jobs(
    config iii.queues, me iii._workers, row_ids tid[], moment timestamptz
) returns text
language plpgsql as $$
declare
    lines text;
begin
    if config.group_rate_limit is not null then
        perform iii._count_group_starts(config.name, row_ids, moment);
    end if;
    with claimed as (
        update iii._jobs j set stage = 'ready', worker = me.id, attempt = attempt + 1, started_at = moment
        where ctid = any (row_ids)
        returning e'\n' || id::text || e'\t'
            || array_position(me.functions, function_id)::text || e'\t' || attempt::text || e'\t'
            || case when metadata is null and progress is null and not has_steps then ''
                    else jsonb_build_object(
                        'metadata', metadata, 'progress', progress, 'has_steps', has_steps,
                        'wait_step', wait_step, 'wait_occurrence', wait_occurrence)::text end
            || e'\t' || payload::text as line, priority, run_at, seq)
    select string_agg(line, '' order by priority desc, run_at, seq) into lines from claimed;
    return lines;
end $$;

-- Runs the checks of waits and groups, if some are `pending`, and whatever else must come before the
-- search for jobs. `resume` is set if more remain.
create or replace function iii._run_checks(
    config iii.queues, me iii._workers, want jsonb, pending boolean,
    out made_ready integer, out resume timestamptz
)
language plpgsql as $$
declare
    q constant text := config.name;
    since constant timestamptz := iii._moment((want -> 'since')::bigint);
    checked record;
begin
    made_ready := 0;
    if pending then
        perform from iii._wait_checks where queue = q and at >= since limit 1;
        if found then
            resume := (iii._run_wait_checks(q, since)).resume;
        end if;
    end if;
    if iii._takes_turns(config) then
        checked := iii._update_line(config, me.functions, since);
        made_ready := checked.lined;
        resume := least(resume, checked.resume);
        return;
    elsif since = 'epoch' and iii._free_from_groups(config) then
        resume := since;
    end if;
    if pending and config.type = 'fifo' then
        checked := iii._take_group_checks(q, since);
        made_ready := iii._advance_checked(config, checked.groups, checked.floors, want);
        resume := least(resume, checked.resume);
    end if;
end $$;

-- One queue's part of an exchange. `want` is a Want and the answer's first line is a Claim, both in
-- db/exchange.py. `ended_groups` have just lost jobs, whose floors are in `floors`.
create or replace function iii._claim(me iii._workers, want jsonb, ended_groups text[], floors jsonb[])
returns text
language plpgsql as $$
declare
    q constant text := want ->> 'queue';
    since constant timestamptz := iii._moment((want -> 'since')::bigint);
    running constant integer := want -> 'running';
    -- As an assignment it costs less than as a statement.
    locked constant text := pg_advisory_xact_lock(iii._key('queue', q));
    config iii.queues;
    holders iii._slot_holders;
    allowed record;
    checked record;
    due record;
    moment timestamptz;
    began timestamptz;  -- when its attempts began, if later than `moment`
    snapshot text;  -- null unless we looked for jobs
    made_ready integer := 0;
    resume timestamptz;
    turns boolean;
begin
    select * into config from iii.queues where name = q;
    select * into holders from iii._slot_holders where queue = q order by n desc limit 1;
    if ended_groups is null then
        null;
    elsif config.type = 'fifo' then
        made_ready := iii._advance(config, ended_groups, floors, want);
    elsif config.group_concurrency is not null then
        ended_groups := array(select distinct unnest(ended_groups));
        made_ready := iii._plan_turns(config, me.functions, ended_groups,
                                      array_fill(true, array[cardinality(ended_groups)]));
    end if;
    moment := clock_timestamp();
    allowed := iii._allowed_starts(config, holders.holders, me.id, running,
                                   (want -> 'room')::integer, moment);

    if allowed.slots = 0 or (want -> 'suspects_only')::boolean then
        select lines, (lines <> '')::integer as got, null::json as last, null::jsonb as arrivals,
               null::jsonb as skipped
        into due from coalesce(case when allowed.slots > 0 then iii._start_suspect(config, me, moment) end, '') lines;
        allowed.limited := case when allowed.slots = 0 or due.got > 0 then allowed.limited end;
    else
        -- Our own id first: with it, the snapshot names every transaction that may commit late.
        snapshot := pg_current_xact_id()::text;
        snapshot := snapshot || ':' || pg_current_snapshot()::text;
        -- One probe first, since most claims find no check of either kind and the calls cost more.
        perform from iii._wait_checks where queue = q and at >= since
        union all
        select from iii._group_checks where config.type = 'fifo' and queue = q and at >= since
        limit 1;
        turns := iii._takes_turns(config);
        if found or since = 'epoch' or turns then
            checked := iii._run_checks(config, me, want, found);
            made_ready := made_ready + checked.made_ready;
            resume := checked.resume;
            moment := clock_timestamp();
        end if;
        if turns then
            due := iii._take_turns(config, me, allowed.slots, want, moment);
            began := due.began;
        else
            due := iii._start_due_jobs(config, me, allowed.slots, want, moment);
        end if;
        if due.last is null then
            allowed.limited := null;
            allowed.wake_at := least(iii._next_due(q, moment),
                                     case when turns then iii._next_turn(q, since) end);
        elsif due.got < allowed.slots then
            allowed.wake_at := moment;  -- it stopped early, and slots are still free
        end if;
    end if;

    if made_ready > due.got then
        perform iii._notify_if_idle(q);
    end if;
    -- A worker that only replaces the jobs that it ends has nothing new to record.
    if config.rate_limit is not null or holders.holders -> me.id::text is distinct from
            jsonb_build_array(running + due.got, case when allowed.limited = 'concurrency' then 0 end) then
        perform iii._count_starts(config, holders, me.id, running, due.got, allowed.limited, allowed.free,
                                  allowed.started_before, coalesce(began, moment));
    end if;
    return json_build_object(
        'got', due.got, 'limited', allowed.limited, 'micros', iii._micros(coalesce(began, moment)),
        'wake_in', extract(epoch from allowed.wake_at - moment), 'timeout_ms', config.timeout_ms,
        'poll_interval_ms', coalesce(config.poll_interval_ms, 1000),
        'concurrency', config.concurrency, 'rewinds', coalesce(holders.rewinds, 0),
        'snapshot', snapshot, 'last', due.last, 'arrivals', due.arrivals, 'skipped', due.skipped,
        'resume', iii._micros(resume), 'grouping', concat_ws(
            ' ', config.type, config.message_group_field, config.group_concurrency, config.group_rate_limit)
    )::text || due.lines;
end $$;
