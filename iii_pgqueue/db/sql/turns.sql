-- Groups that take turns, on a standard queue. All of it runs under the queue's lock.
--
-- A group with a job that may start has one place in the line, which is its row in iii._groups. In
-- its turn it starts jobs and goes to the back. A group that can start nothing leaves the line until
-- a job of its own ends, a time comes or a check is made, so it costs the others nothing.
--
-- The place belongs to the group and not, as on a FIFO queue, to one of its jobs. That job might be
-- delayed, locked, or of a function that no worker has, and it must not hold up the rest.

-- Those of a group's jobs that count against group_concurrency. `started` has them all, if not null.
create or replace function iii._still_running(q text, g text, started uuid[]) returns uuid[]
language plpgsql stable as $$
begin
    -- No partial index matches this spelling of the stage.
    if started is not null then
        return array(select id from iii._jobs where id = any (started) and stage >= 'ready');
    end if;
    return array(select id from iii._jobs where queue = q and group_key = g and stage >= 'ready'
                   and (takes_turns or worker is not null));
end $$;

-- What a group's parked jobs call for, in two index probes for each of their functions: the functions
-- that have a job due, the best due job, and the next time at which that may change. A worker
-- prefers the functions that it has, so that a job that it can't run hides none that it can.
create or replace function iii._survey_group(
    q text, g text, mine text[], moment timestamptz,
    out functions text[], out own boolean, out best_priority integer, out best_run_at timestamptz,
    out best_seq bigint, out wake_at timestamptz
)
language plpgsql as $$
declare
    j record;
    fn text collate "C" := '';
    above integer;
begin
    loop
        select function_id, priority, run_at, seq, function_id = any (mine) as mine into j from iii._jobs
        where queue = q and group_key = g and takes_turns and stage = 'parked' and function_id > fn
        order by function_id, priority desc, run_at, seq limit 1;
        exit when not found;
        fn := j.function_id;
        while j.run_at > moment loop
            wake_at := least(wake_at, j.run_at);
            above := j.priority;
            select function_id, priority, run_at, seq, function_id = any (mine) as mine into j
            from iii._jobs
            where queue = q and group_key = g and takes_turns and stage = 'parked'
              and function_id = fn and priority < above
            order by priority desc, run_at, seq limit 1;
        end loop;
        continue when j.run_at is null;
        functions := functions || fn;
        if own is null or (j.mine, j.priority, best_run_at, best_seq) > (own, best_priority, j.run_at, j.seq) then
            own := j.mine;
            best_priority := j.priority;
            best_run_at := j.run_at;
            best_seq := j.seq;
        end if;
    end loop;
end $$;

-- Decides whether a group is in the line, and returns that. `cause` is why we ask:
--   changed  its jobs may be any, so its row is rebuilt from them
--   missed   the same, after a turn in which it had room but started nothing
--   room     only its room has changed, so what its row says of its jobs still serves
create or replace function iii._plan_turn(
    config iii.queues, mine text[], g text, moment timestamptz, cause text
) returns boolean
language plpgsql as $$
declare
    q constant text := config.name;
    old iii._groups;
    new iii._groups;
    jobs record;
    held record;
    locked boolean := false;
begin
    delete from iii._groups where ctid = (
        select ctid from iii._groups where queue = q and group_key = g order by changed_at desc limit 1)
    returning * into old;
    if cause = 'room' and (old.turn_at is not null or old.limited_by = 'concurrency') then
        new := old;
    else
        jobs := iii._survey_group(q, g, mine, moment);
        if jobs.functions is null and jobs.wake_at is null then
            if old.queue is null then
                -- Any that it has were parked by a producer whose snapshot had the queue as FIFO.
                perform iii._move_into_groups(config, array(
                    select ctid from iii._jobs
                    where queue = q and group_key = g and stage < 'ready' and not takes_turns
                    for update skip locked));
            end if;
            return false;
        end if;
        new.functions := jobs.functions;
        new.priority := coalesce(jobs.best_priority, 0);
        new.after_run_at := jobs.best_run_at;
        new.after_seq := jobs.best_seq - 1;
        new.wake_at := jobs.wake_at;
        new.planned_at := moment;
        new.turns := 0;
        locked := cause = 'missed' and jobs.own and new.priority = old.priority
                  and (jobs.best_run_at, jobs.best_seq) > (old.after_run_at, old.after_seq);
    end if;

    new.queue := q;
    new.group_key := g;
    new.changed_at := clock_timestamp();
    new.turn_at := null;
    new.place := 1;
    new.limited_by := null;
    new.started := null;
    if new.functions is not null then
        held := iii._group_held_until(config, g, moment);
        if config.group_concurrency is not null then
            new.started := iii._still_running(q, g, old.started);
        end if;
        if held.until is not null then
            new.wake_at := held.until;
            new.limited_by := held.limited_by;
        elsif cardinality(new.started) >= config.group_concurrency then
            new.limited_by := 'concurrency';
        elsif locked then
            -- Open transactions have locked all its due jobs, and may roll back.
            new.wake_at := least(new.wake_at, moment + '250 ms');
        elsif cause = 'changed' and old.turn_at is not null and old.priority = new.priority
              and old.functions @> new.functions then
            -- It keeps its place, since no worker has passed it that could serve it now.
            new.turn_at := old.turn_at;
            new.place := old.place;
        else
            new.turn_at := new.changed_at;
        end if;
    end if;
    insert into iii._groups values (new.*);
    return new.turn_at is not null;
end $$;

-- Whether a group's row still names its only function and its highest priority. It doesn't look at
-- the jobs that have those, and so passes none of the dead index entries in front of them.
create or replace function iii._plan_still_holds(plan iii._groups) returns boolean
language plpgsql stable as $$
begin
    return cardinality(plan.functions) = 1 and coalesce(
        (select seq from iii._jobs
         where queue = plan.queue and group_key = plan.group_key and takes_turns and stage = 'parked'
           and function_id < plan.functions[1] order by function_id limit 1),
        (select seq from iii._jobs
         where queue = plan.queue and group_key = plan.group_key and takes_turns and stage = 'parked'
           and function_id > plan.functions[1] order by function_id limit 1),
        (select seq from iii._jobs
         where queue = plan.queue and group_key = plan.group_key and takes_turns and stage = 'parked'
           and function_id = plan.functions[1] and priority > plan.priority
         order by priority desc limit 1)) is null;
end $$;

-- Plans these groups, and returns how many are in the line. With `ended` and `floors`, as their checks
-- give them, it spares those whose next turn will serve as it is.
create or replace function iii._plan_turns(
    config iii.queues, mine text[], groups text[], ended boolean[] default null, floors jsonb[] default null
) returns integer
language plpgsql as $$
declare
    moment constant timestamptz := clock_timestamp();
    stale record;
    lined integer := 0;
begin
    for stale in
        select g, (plan).turn_at is not null as in_line, case
            when low is not null or only_ended is null then 'changed'
            when only_ended then 'room'
            when (plan).turn_at is null and (plan).limited_by is distinct from 'concurrency' then 'changed'
            when iii._plan_still_holds(plan) then 'room' else 'changed' end as cause
        from (select g, only_ended, low, (
                  select p from iii._groups p where queue = config.name and group_key = g
                  order by changed_at desc limit 1) as plan
              from (select unnest(groups), unnest(ended), unnest(floors)) u (g, only_ended, low)
              offset 0) planned
        where (only_ended and low is null and ((plan).queue is null or (plan).turn_at is not null)) is not true
    loop
        lined := lined + case when stale.in_line and stale.cause = 'room' then 1
                              else iii._plan_turn(config, mine, stale.g, moment, stale.cause)::integer end;
    end loop;
    return lined;
end $$;

-- Shares `n` slots among the groups in `line`, which have one priority. It locks their jobs, and sends
-- them to the back of the line. If `bytes` is too much for one claim, no group has moved.
-- `replan` are the groups that ran out of jobs or of room, and `causes` says which.
create or replace function iii._lock_turns(
    config iii.queues, mine text[], line tid[], n integer, snoozes boolean, moment timestamptz,
    out row_ids tid[], out bytes bigint, out keyed boolean, out suspects boolean,
    out replan text[], out causes text[]
)
language plpgsql as $$
declare
    q constant text := config.name;
    groups constant integer := cardinality(line);
    back constant timestamptz := clock_timestamp();
begin
    with turn as materialized (
        select row_id, g, running, all_mine, jobs.*,
               case when room = 0 then 'room' when ids is null then 'missed'
                    when cardinality(ids) < room or stale then 'changed' end as cause,
               place + case when place <= n % groups then groups else 0 end as new_place
        from (select row_id, place::integer, n / groups + (place <= n % groups)::integer
              from unnest(line) with ordinality u (row_id, place)) u (row_id, place, share),
        lateral (
            select group_key as g, priority, functions, after_run_at, after_seq,
                   functions <@ mine as all_mine,
                   -- A job that was locked as a turn passed it is found by the next plan.
                   turns >= 16 and planned_at < moment - interval '1 s' as stale,
                   case when config.group_concurrency is null then null
                        when cardinality(started) + share <= config.group_concurrency then started
                        when started is null then iii._still_running(q, group_key, null)
                        else array(select id from iii._jobs where id = any (started) and stage >= 'ready')
                   end as running
            from iii._groups where ctid = row_id offset 0) t,
        lateral (
            select greatest(least(
                share, config.group_concurrency - cardinality(running),
                case when config.group_rate_limit is not null
                     then (iii._group_allowance(config, g, moment)).allowed end,
                case when snoozes and iii._group_snoozed_until(q, g, moment) is not null then 0 end
            ), 0) as room offset 0) limits,
        lateral (
            select array_agg(job_row) as job_rows, array_agg(id) as ids, array_agg(seq) as seqs,
                   max(run_at) as run_at, sum(size) as size, bool_or(has_key) as has_key,
                   max(crashes) as crashes
            from (select j.* from (select unnest(t.functions)) f (fn), lateral (
                      select ctid as job_row, id, run_at, seq, crashes,
                             dedupe_key is not null or expires_at is not null as has_key,
                             iii._size_bound(payload, metadata, progress) as size
                      from iii._jobs
                      where queue = q and group_key = g and takes_turns and stage = 'parked'
                        and function_id = fn and priority = t.priority
                        and (run_at, seq) > (after_run_at, after_seq) and run_at <= moment
                      order by run_at, seq limit room for update skip locked) j
                  where all_mine or fn = any (mine) order by run_at, seq limit room) oldest) jobs
    ), moved as (
        update iii._groups
        set changed_at = back, turn_at = back, place = new_place, turns = turns + 1,
            started = case when running is not null then running || ids end,
            -- Another worker may have yet to take earlier jobs, of functions that we lack.
            after_run_at = case when all_mine then run_at else after_run_at end,
            after_seq = case when all_mine then seqs[cardinality(seqs)] else after_seq end
        from turn
        where ctid = row_id and ids is not null
          and (n = 1 or (select sum(size) from turn) <= iii._claim_bytes())
    )
    select array(select unnest(job_rows) from turn), sum(size), bool_or(has_key), max(crashes) >= 2,
           array_agg(g) filter (where cause is not null), array_agg(cause) filter (where cause is not null)
    into row_ids, bytes, keyed, suspects, replan, causes from turn;
end $$;

-- Jobs end without the queue's lock, so a group's room may come from one that ended during this claim.
-- No start may be on record before that end, and all that a claim starts have one started_at. So this
-- moves the starts in `lines` from `was` to the present, which it returns.
create or replace function iii._move_starts_to_now(config iii.queues, lines text, was timestamptz)
returns timestamptz
language plpgsql as $$
declare
    moment constant timestamptz := clock_timestamp();
begin
    if lines <> '' then
        update iii._jobs set started_at = moment
        where id = any (array(select left(l, 36)::uuid from unnest(string_to_array(lines, e'\n')) l
                              where l <> ''));
        update iii._group_starts set at = moment where queue = config.name and at = was;
    end if;
    return moment;
end $$;

-- _start_due_jobs, for a queue whose groups take turns. Here the cursor moves along the line.
create or replace function iii._take_turns(
    config iii.queues, me iii._workers, slots integer, want jsonb, moment timestamptz,
    out lines text, out got integer, out last json, out arrivals jsonb, out skipped jsonb,
    out began timestamptz
)
language plpgsql as $$
declare
    q constant text := config.name;
    since constant timestamptz := iii._moment((want -> 'since')::bigint);
    snoozes boolean;
    positions jsonb;
    resume_at jsonb;
    n integer := slots;
    line record;
    turns record;
begin
    lines := '';
    got := 0;
    began := moment;
    -- Each round serves one priority. A group that has too few jobs leaves its slots to the next round.
    for round in 1 .. 32 loop
        select (select jsonb_agg(jsonb_build_array(priority, iii._micros(first), 0))
                from (select priority, min(turn_at) from iii._groups
                      where queue = q and priority <> 0 and turn_at >= since
                      group by priority) a (priority, first)),
               (select until from iii._group_snoozes where queue = q and until > moment
                order by until limit 1) is not null
        into arrivals, snoozes;
        positions := case when arrivals is null then want -> 'positions'
                          else iii._merge_positions(want, arrivals) end;
        for i in 0 .. jsonb_array_length(positions) - 1 loop
            resume_at := positions -> i;
            select array_agg(ctid) as row_ids, array_agg(place) as places, max(turn_at) as turn_at
            into line
            from (select ctid, turn_at, place from iii._groups
                  where queue = q and priority = (resume_at -> 0)::integer
                    and turn_at is not null and place > 0 and functions && me.functions
                    and (turn_at, place) > (iii._moment((resume_at -> 1)::bigint), (resume_at -> 2)::integer)
                  order by turn_at, place limit n) front;
            exit when line.row_ids is not null;
        end loop;
        if line.row_ids is null then
            last := null;
            return;
        end if;

        turns := iii._lock_turns(config, me.functions, line.row_ids, n, snoozes, moment);
        if turns.bytes > iii._claim_bytes() and n > 1 then
            n := greatest(cardinality(turns.row_ids) * iii._claim_bytes()::bigint / turns.bytes, 1);
            continue;
        end if;
        last := json_build_array(resume_at -> 0, iii._micros(line.turn_at),
                                 line.places[cardinality(line.places)]);
        if turns.suspects then
            -- Each has had its turn, and counts as running until a process takes it alone.
            with handed as (
                update iii._jobs set stage = 'ready' where ctid = any (turns.row_ids) and crashes >= 2)
            select array_agg(ctid) into turns.row_ids from iii._jobs
            where ctid = any (turns.row_ids) and crashes < 2;
        end if;
        if turns.keyed then
            turns.row_ids := iii._confirm_starts(turns.row_ids);
        end if;
        if turns.row_ids <> '{}' then
            if config.group_concurrency is not null then
                began := iii._move_starts_to_now(config, lines, began);
            end if;
            lines := lines || iii._start_jobs(config, me, turns.row_ids, began);
            got := got + cardinality(turns.row_ids);
        end if;
        for i in 1 .. coalesce(cardinality(turns.replan), 0) loop
            perform iii._plan_turn(config, me.functions, turns.replan[i], moment, turns.causes[i]);
        end loop;
        exit when got = slots or octet_length(lines) > iii._claim_bytes() / 2;
        n := least(n, slots - got);
    end loop;
    last := coalesce(last, resume_at::json);
end $$;
