-- Claiming one queue's jobs for a worker. All of it runs under that queue's advisory lock.

-- Locks up to n due jobs, looking only past the worker's cursor (see worker/cursor.py).
-- `positions` is [[priority, run_at, seq], ...], where each priority's backlog resumes. Whatever
-- became due from `since` on is new to the worker: `arrivals` reports it in the same form.
create or replace function iii._lock_due_jobs(
    q text, functions text[], n integer, positions jsonb, lowest integer, since timestamptz,
    moment timestamptz, out row_ids tid[], out last json, out arrivals jsonb
)
language plpgsql as $$
declare
    resume_at jsonb;
    got record;
    keyed boolean := false;
begin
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
    end if;
    if arrivals is not null then
        select jsonb_agg(l) into positions
        from (select distinct on (l -> 0) l from jsonb_array_elements(positions || arrivals) l
              where (l -> 0)::integer >= lowest order by l -> 0 desc, l) merged;
    end if;

    for i in 0 .. jsonb_array_length(positions) - 1 loop
        resume_at := positions -> i;
        select array_agg(ctid) as row_ids, array_agg(seq) as seqs, max(run_at) as run_at,
               bool_or(dedupe_key is not null or expires_at is not null) as keyed
        into got
        from (select ctid, run_at, seq, dedupe_key, expires_at from iii._jobs
              where queue = q and stage = 'ready' and priority = (resume_at -> 0)::integer
                and (run_at, seq) > (iii._moment((resume_at -> 1)::bigint), (resume_at -> 2)::bigint)
                and run_at <= moment
                and worker is null and crashes < 2 and function_id = any (functions)
              order by run_at, seq limit n for update skip locked) due;
        continue when got.row_ids is null;
        row_ids := row_ids || got.row_ids;
        keyed := keyed or got.keyed;
        n := n - cardinality(got.row_ids);
        if n = 0 then
            last := json_build_array(resume_at -> 0, iii._micros(got.run_at),
                                     got.seqs[cardinality(got.seqs)]);
            exit;
        end if;
    end loop;
    if keyed then
        row_ids := iii._confirm_starts(row_ids);
    end if;
end $$;

-- A suspect is a job that was in two processes that died. It goes to a process that runs no other.
create or replace function iii._lock_suspect(q text, functions text[], moment timestamptz)
returns tid[]
language plpgsql as $$
begin
    return array(
        select ctid from iii._jobs
        where queue = q and crashes >= 2 and run_at <= moment and stage > 'returned'
          and worker is null and function_id = any (functions)
        order by run_at limit 1 for update skip locked);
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
create or replace function iii._start_jobs(me iii._workers, row_ids tid[], moment timestamptz)
returns text
language plpgsql as $$
declare
    lines text;
begin
    with claimed as (
        update iii._jobs j set worker = me.id, attempt = attempt + 1, started_at = moment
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

-- One queue's part of an exchange. `want` is a Want and the answer's first line is a Claim, both in
-- db/exchange.py. `ended_groups` have just lost their heads, whose floors are in `floors`.
create or replace function iii._claim(
    me iii._workers, want jsonb, ended_groups text[], floors jsonb[]
) returns text
language plpgsql as $$
declare
    q constant text := want ->> 'queue';
    since constant timestamptz := iii._moment((want -> 'since')::bigint);
    config iii.queues;
    holders iii._slot_holders;
    allowed record;
    checked record;
    due record;
    moment timestamptz;
    snapshot text;  -- null unless we looked for jobs
    new_heads integer := 0;
    resume timestamptz;
    row_ids tid[];
    last json;
    arrivals jsonb;
    got integer;
begin
    perform pg_advisory_xact_lock(iii._key('queue', q));
    select * into config from iii.queues where name = q;
    select * into holders from iii._slot_holders where queue = q order by n desc limit 1;
    if ended_groups is not null and config.type = 'fifo' then
        new_heads := iii._advance(config, ended_groups, floors, want);
    end if;
    moment := clock_timestamp();
    allowed := iii._allowed_starts(config, holders.holders, me.id, (want -> 'running')::integer,
                                   (want -> 'room')::integer, moment);

    if allowed.slots > 0 and (want -> 'suspects_only')::boolean then
        row_ids := iii._lock_suspect(q, me.functions, moment);
        allowed.limited := case when row_ids <> '{}' then allowed.limited end;
    elsif allowed.slots > 0 then
        -- Our own id first: with it, the snapshot names every transaction that may commit late.
        snapshot := pg_current_xact_id()::text;
        snapshot := snapshot || ':' || pg_current_snapshot()::text;
        -- A probe first, since most queues have no workflow and the call costs more.
        perform from iii._wait_checks where queue = q and at >= since limit 1;
        if found then
            checked := iii._run_wait_checks(q, since);
            resume := checked.resume;
            moment := clock_timestamp();
        end if;
        -- A sweep also frees jobs that were parked just as the queue stopped being FIFO.
        if config.type = 'fifo' or since = 'epoch' then
            perform from iii._group_checks where queue = q and at >= since limit 1;
            if found then
                checked := iii._take_group_checks(q, since);
                new_heads := new_heads + iii._advance_checked(config, checked.groups, checked.floors, want);
                resume := least(resume, checked.resume);
            end if;
            moment := clock_timestamp();
        end if;
        due := iii._lock_due_jobs(q, me.functions, allowed.slots, want -> 'positions',
                                  (want -> 'lowest_priority')::integer, since, moment);
        row_ids := due.row_ids;
        last := due.last;
        arrivals := due.arrivals;
        if last is null then
            allowed.limited := null;
            allowed.wake_at := iii._next_due(q, moment);
        elsif cardinality(row_ids) < allowed.slots then
            allowed.wake_at := moment;  -- some were put off, and their slots are still free
        end if;
    end if;

    got := coalesce(cardinality(row_ids), 0);
    if new_heads > got then
        perform iii._notify_if_idle(q);
    end if;
    perform iii._count_starts(config, holders, me.id, (want -> 'running')::integer, got,
                              allowed.limited, allowed.free, allowed.started_before, moment);
    return json_build_object(
        'got', got, 'limited', allowed.limited, 'micros', iii._micros(moment),
        'wake_in', extract(epoch from allowed.wake_at - moment), 'timeout_ms', config.timeout_ms,
        'poll_interval_ms', coalesce(config.poll_interval_ms, 1000),
        'concurrency', config.concurrency, 'rewinds', coalesce(holders.rewinds, 0),
        'snapshot', snapshot, 'last', last, 'arrivals', arrivals, 'resume', iii._micros(resume)
    )::text || case when got > 0 then iii._start_jobs(me, row_ids, moment) else '' end;
end $$;
