-- The worker's round trip: end attempts, apply their effects, advance groups and claim.

-- Frees the dedupe keys of jobs about to start. A job that an open transaction has enqueued again
-- must not start before that commits, so it is put off. Returns the rest.
create or replace function iii._free_keys(places tid[]) returns tid[]
language plpgsql as $$
declare
    j record;
begin
    for j in select ctid, id, queue, dedupe_key from iii._jobs
             where ctid = any (places) and dedupe_key is not null loop
        delete from iii._dedupe where ctid = (
            select ctid from iii._dedupe
            where queue = j.queue and key = j.dedupe_key and job_id = j.id and expires_at is null
            for update skip locked);
        delete from iii._unstarted where ctid = (
            select ctid from iii._unstarted where job_id = j.id for update skip locked);
        if not found and exists (select from iii._unstarted where job_id = j.id) then
            update iii._jobs set run_at = clock_timestamp() + '50 ms' where ctid = j.ctid;
            places := array_remove(places, j.ctid);
        end if;
    end loop;
    return places;
end $$;

-- Locks up to n due jobs, looking only past the worker's cursor (see worker/cursor.py).
-- `lanes` is [[priority, run_at, seq], ...], where each priority's backlog resumes. Whatever
-- became due from `since` on is new to the worker: `arrivals` reports it in the same form.
create or replace function iii._pick(
    q text, functions text[], n integer, lanes jsonb, lowest integer, since timestamptz,
    moment timestamptz, out places tid[], out last json, out arrivals jsonb
)
language plpgsql as $$
declare
    lane jsonb;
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
        select jsonb_agg(l) into lanes
        from (select distinct on (l -> 0) l from jsonb_array_elements(lanes || arrivals) l
              where (l -> 0)::integer >= lowest order by l -> 0 desc, l) merged;
    end if;

    for i in 0 .. jsonb_array_length(lanes) - 1 loop
        lane := lanes -> i;
        select array_agg(ctid) as places, array_agg(seq) as seqs, max(run_at) as run_at,
               bool_or(dedupe_key is not null) as keyed
        into got
        from (select ctid, run_at, seq, dedupe_key from iii._jobs
              where queue = q and stage = 'ready' and priority = (lane -> 0)::integer
                and (run_at, seq) > (iii._moment((lane -> 1)::bigint), (lane -> 2)::bigint)
                and run_at <= moment
                and worker is null and crashes < 2 and function_id = any (functions)
              order by run_at, seq limit n for update skip locked) due;
        continue when got.places is null;
        places := places || got.places;
        keyed := keyed or got.keyed;
        n := n - cardinality(got.places);
        if n = 0 then
            last := json_build_array(lane -> 0, iii._micros(got.run_at),
                                     got.seqs[cardinality(got.seqs)]);
            exit;
        end if;
    end loop;
    if keyed then
        places := iii._free_keys(places);
    end if;
end $$;

-- One queue's part of an exchange. Returns a line of JSON (see Claim in store/exchange.py), then
-- a line for each job: id, function number, attempt, extras, payload.
create or replace function iii._claim(
    me iii._workers, want jsonb, ended text[], floors bigint[], settled bigint
) returns text
language plpgsql as $$
declare
    q constant text := want ->> 0;
    running constant integer := want -> 1;
    room constant integer := want -> 2;
    since constant timestamptz := iii._moment((want -> 3)::bigint);
    config iii.queues;
    ledger iii._ledger;
    mine jsonb;
    others jsonb;
    slots integer;
    free integer;
    limited text;      -- what stopped the claim, if not a lack of jobs or of the worker's room
    moment timestamptz;
    wake_at timestamptz;
    snapshot text;     -- null unless we looked for jobs
    heads integer := 0;
    resume timestamptz;
    places tid[];
    last json;
    arrivals jsonb;
    got integer;
    jobs text;
    r record;
    rate record;
begin
    perform pg_advisory_xact_lock(iii._key('queue', q));
    select * into config from iii.queues where name = q;
    select * into ledger from iii._ledger where queue = q order by n desc limit 1;
    if ended is not null then
        heads := iii._advance(config, ended, floors, settled);
    end if;

    mine := ledger.holders -> me.id::text;
    others := coalesce(ledger.holders - me.id::text, '{}');
    if others = '{}' then
        slots := greatest(config.concurrency - running, 0);
    else
        r := iii._fair_slots(config.concurrency, others, running, (mine ->> 1)::bigint);
        slots := r.allowed;
        free := r.free;
    end if;
    if slots <= room and room > 0 then
        limited := 'concurrency';
    end if;
    slots := least(slots, room);

    moment := clock_timestamp();
    if config.name is null or config.paused or config.snoozed_until > moment then
        slots := 0;
        limited := 'paused';
        wake_at := case when not config.paused then config.snoozed_until end;
    elsif config.rate_limit is not null then
        rate := iii._rate_allowance(config, moment);
        if rate.allowed <= slots and slots > 0 then
            slots := rate.allowed;
            limited := 'rate';
            wake_at := rate.frees_at;
        end if;
    end if;

    if slots > 0 and (want -> 6)::boolean then
        -- A suspect, for a process that will run nothing else.
        places := array(
            select ctid from iii._jobs
            where queue = q and crashes >= 2 and run_at <= moment and stage > 'returned'
              and worker is null and function_id = any (me.functions)
            order by run_at limit 1 for update skip locked);
        if places = '{}' then
            limited := null;
        end if;
    elsif slots > 0 then
        -- Our own id first: with it, the snapshot names every transaction that may commit late.
        snapshot := pg_current_xact_id()::text;
        snapshot := snapshot || ':' || pg_current_snapshot()::text;
        -- A sweep also frees jobs that were parked just as the queue stopped being FIFO.
        if config.type = 'fifo' or since = 'epoch' then
            r := iii._answer_knocks(config, since, settled);
            heads := heads + r.advanced;
            resume := r.resume;
            moment := clock_timestamp();
        end if;
        r := iii._pick(q, me.functions, slots, want -> 4, (want -> 5)::integer, since, moment);
        places := r.places;
        last := r.last;
        arrivals := r.arrivals;
        if last is null then
            limited := null;
            wake_at := least(
                (select run_at from iii._jobs
                 where queue = q and stage = 'ready' and priority = 0 and run_at > moment
                 order by run_at limit 1),
                (select run_at from iii._jobs
                 where queue = q and stage > 'returned' and priority <> 0 and run_at > moment
                 order by run_at limit 1));
        elsif cardinality(places) < slots then
            wake_at := moment;  -- some were put off, and their slots are still free
        end if;
    end if;

    got := coalesce(cardinality(places), 0);
    if got > 0 then
        with claimed as (
            update iii._jobs set worker = me.id, attempt = attempt + 1, started_at = moment
            where ctid = any (places)
            returning e'\n' || id::text || e'\t'
                || array_position(me.functions, function_id)::text || e'\t' || attempt::text || e'\t'
                || case when metadata is null and progress is null then ''
                        else jsonb_build_array(metadata, progress)::text end
                || e'\t' || payload::text as line, priority, run_at, seq)
        select string_agg(line, '' order by priority desc, run_at, seq) into jobs from claimed;
        if config.rate_limit is not null then
            insert into iii._starts values (q, moment, got, rate.total + got);
        end if;
    end if;
    if heads > got then
        perform iii._ring(q);
    end if;

    -- A busy worker replaces the jobs that it ends, so its entry seldom changes.
    if limited = 'concurrency' then
        mine := jsonb_build_array(running + got, case
            when running + got > 0 then 0
            when mine -> 0 = '0' then (mine ->> 1)::bigint
            else iii._micros(moment) end);
    else
        mine := case when running + got > 0 then jsonb_build_array(running + got, null) end;
    end if;
    if mine is distinct from ledger.holders -> me.id::text then
        perform iii._write_ledger(
            ledger, q, others || coalesce(jsonb_set('{}', array[me.id::text], mine), '{}'),
            free - got);
    end if;

    return json_build_array(
        got, limited, extract(epoch from wake_at - moment), config.timeout_ms,
        coalesce(config.poll_interval_ms, 1000), config.concurrency, coalesce(ledger.rewinds, 0),
        snapshot, last, arrivals, iii._micros(resume), iii._micros(moment))::text || coalesce(jobs, '');
end $$;

-- `wants` is sorted by queue, and names every queue that a completed job came from:
-- [[queue, attempts still running, room for more, since, lanes, lowest, suspects only], ...].
-- Returns a line of JSON, [start time, newest job number, fates of the failures], then the claims.
create or replace function iii._exchange(
    w bigint, worker_epoch integer, completed uuid[], results jsonb, writes text, children text,
    failures jsonb, wants jsonb, settled bigint
) returns text
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off
set enable_bitmapscan = off set enable_hashjoin = off set enable_mergejoin = off set jit = off
set lock_timeout = '20ms' as $$
declare
    -- Both are read before this transaction has an id; the cursor depends on that.
    began constant bigint := iii._micros(clock_timestamp());
    newest constant bigint := pg_sequence_last_value('iii._job_seq');
    me iii._workers;
    heads record;
    queues text[];
    groups text[];
    floors bigint[];
    fates json;
    answer text;
    want jsonb;
begin
    if current_setting('transaction_isolation') <> 'read committed' then
        raise exception using errcode = 'invalid_transaction_state',
            message = 'a worker needs READ COMMITTED';
    end if;
    if pg_try_advisory_xact_lock_shared(iii._key('worker', w::text)) then
        select * into me from iii._workers where id = w and epoch = worker_epoch;
    end if;
    if me.id is null then
        raise exception using errcode = 'II003', message = 'this worker was presumed dead';
    elsif me.server <> pg_postmaster_start_time() then
        -- A pooler hid a failover. Commits may be lost, so the worker must join again.
        raise exception using errcode = 'connection_failure', message = 'the server has changed';
    end if;
    -- Unpacked once here, not once for each job that is compared with it.
    me.functions := me.functions[:];

    if completed is not null then
        heads := iii._complete(w, me.name, completed, results);
        queues := heads.queues;
        if writes is not null or children is not null then
            perform iii._apply(writes, children);
        end if;
    end if;
    if failures is not null then
        select json_agg(iii._fail(w, me.name, (f ->> 0)::uuid, (f ->> 1)::bigint, f ->> 2, f ->> 3,
                                  f ->> 4, (f ->> 5)::float8, (f ->> 6)::boolean))
        into fates from jsonb_array_elements(failures) f;
    end if;

    -- What could block is behind us. From here we wait only for our turn at each queue.
    answer := set_config('lock_timeout', '2s', true);
    answer := json_build_array(began, newest, fates);
    for i in 0 .. jsonb_array_length(wants) - 1 loop
        want := wants -> i;
        if queues is null then
            null;
        elsif want ->> 0 = all (queues) then
            groups := heads.groups;
            floors := heads.floors;
        else
            select array_agg(g), array_agg(f) into groups, floors
            from unnest(queues, heads.groups, heads.floors) u (q, g, f) where q = want ->> 0;
        end if;
        answer := answer || e'\n' || iii._claim(me, want, groups, floors, settled);
    end loop;
    return answer;
end $$;
