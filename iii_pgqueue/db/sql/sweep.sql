-- The sweep, which compares the bookkeeping with the jobs' own rows and mends it. Nothing relies on
-- it while only our routines write. It is for rows that were deleted, truncated or edited by hand.
--
-- Each call reads the next few pages of each table, so its cost doesn't grow with them. Every test
-- is one statement, and so sees a job and its bookkeeping at the same moment. The routines for one
-- table take a range of rows, and return a line for the log for each kind of stall that they ended.

create or replace function iii._job_exists(job uuid) returns boolean
language sql stable as $$
    select exists (select from iii._finished where id = job)
        or exists (select from iii._jobs where id = job)
        or exists (select from iii.dead_letters where id = job)
$$;

create or replace function iii._sweep_jobs(low tid, high tid) returns setof text
language plpgsql as $$
declare
    j record;
    fates integer := 0;
begin
    -- A worker's jobs are taken back by way of its row, its queues' rows and its slots.
    for j in select id, worker, started_at from iii._jobs
             where ctid >= low and ctid < high and worker is not null
               and worker <> all (array(select id from iii._workers))
             for update skip locked loop
        perform iii._end_attempt(j.worker, 'unknown', jsonb_build_object(
            'job', j.id, 'claimed', iii._micros(j.started_at), 'outcome', 'interrupted',
            'seconds', 0, 'summary', 'its worker was gone'));
        fates := fates + 1;
    end loop;
    if fates > 0 then
        return next format('took back %s running jobs whose workers were gone', fates);
    end if;

    -- We can't guess a queue's settings, and a wrong guess could reorder its jobs.
    return query
    select distinct format('queue %s has jobs but is not declared, so they can''t start: '
                           'declare it again, and migrate', to_json(queue))
    from iii._jobs where ctid >= low and ctid < high
      and queue <> all (array(select name from iii.queues));

    return query select iii._sweep_waiting_groups(low, high);
    return query select iii._sweep_suspended(low, high);
end $$;

-- Has each group checked that has waiting jobs, and nothing that would start one when it is due.
create or replace function iii._sweep_waiting_groups(low tid, high tid) returns setof text
language plpgsql as $$
declare
    moment constant timestamptz := clock_timestamp();
    stranded record;
begin
    select array_agg(q) as queues, array_agg(g) as groups into stranded
    from (select queue, group_key, min(run_at) from iii._jobs
          where ctid >= low and ctid < high and stage < 'ready' group by 1, 2) waiting (q, g, due),
         lateral (select * from iii.queues where name = q) config
    where (select 1 from iii._group_checks where queue = q and group_key = g limit 1) is null
      and case when config.type = 'fifo' then
              (select 1 from iii._jobs where queue = q and group_key = g and stage > 'returned'
               order by stage desc, seq desc limit 1) is null
              and (select 1 from iii.dead_letters
                   where queue = q and group_key = g and holds_group and config.on_dead_letter = 'hold'
                   limit 1) is null
          else true end
      -- Otherwise its row must give it a place in the line, or say what it is waiting for.
      and (select turn_at is not null or wake_at <= greatest(due, moment + '1 s')
                  or wake_at <= iii._group_snoozed_until(q, g, moment)
                  or limited_by <> 'concurrency' and wake_at is not null
                  or limited_by = 'concurrency' and config.group_concurrency <= (
                      select count(*) from iii._jobs where id = any (started) and stage >= 'ready')
           from iii._groups where queue = q and group_key = g order by changed_at desc limit 1
          ) is not true;
    if stranded.groups is not null then
        perform iii._check_groups_later(stranded.queues, stranded.groups);
        return next format('let %s groups go on that nothing was holding', cardinality(stranded.groups));
    end if;
end $$;

-- A check removes the row of a group that has no waiting job.
create or replace function iii._sweep_group_rows(low tid, high tid) returns setof text
language plpgsql as $$
begin
    perform iii._check_groups_later(array_agg(q), array_agg(g))
    from (select queue, group_key from iii._groups where ctid >= low and ctid < high) listed (q, g)
    where (select 1 from iii._jobs where queue = q and group_key = g and stage < 'ready' limit 1) is null
      and (select 1 from iii._group_checks where queue = q and group_key = g limit 1) is null
    having count(*) > 0;
end $$;

-- Stale keys hold nothing, since a producer checks their jobs. This only frees their space.
create or replace function iii._sweep_keys(low tid, high tid) returns setof text
language plpgsql as $$
begin
    delete from iii._dedupe where ctid = any (array(
        select ctid from iii._dedupe where ctid >= low and ctid < high and expires_at is null
          and (select 1 from iii._jobs where id = job_id) is null
        for update skip locked));
end $$;

create or replace function iii._sweep_unstarted(low tid, high tid) returns setof text
language plpgsql as $$
begin
    delete from iii._unstarted where ctid = any (array(
        select ctid from iii._unstarted where ctid >= low and ctid < high
          and (select 1 from iii._jobs where id = job_id) is null
        for update skip locked));
end $$;

-- The tables that have a row for each worker or queue, and so are small enough to read whole.
create or replace function iii._sweep_workers() returns setof text
language plpgsql as $$
declare
    q text;
    latest iii._slot_holders;
    gone text[];
begin
    if not exists (select from iii.queues where name = 'default') then
        insert into iii.queues (name) values ('default') on conflict do nothing;
        return next 'declared the queue "default" again, with the default settings';
    end if;

    -- A worker with no heartbeat could never be found silent.
    insert into iii._heartbeats (worker)
    select id from iii._workers where id <> all (array(select worker from iii._heartbeats))
    on conflict do nothing;
    delete from iii._heartbeats where worker <> all (array(select id from iii._workers));

    for q in select distinct queue from iii._slots
             where worker <> all (array(select id from iii._workers)) loop
        continue when not pg_try_advisory_xact_lock(iii._key('queue', q));
        select * into latest from iii._slot_holders where queue = q order by n desc limit 1;
        gone := array(select jsonb_object_keys(latest.holders) except select id::text from iii._workers);
        continue when gone = '{}';
        perform iii._write_slot_holders(latest, q, latest.holders - gone, 0);
        perform pg_notify('iii', q);
        return next format('freed the slots in queue %s of workers that were gone', to_json(q));
    end loop;
end $$;

-- Takes one step. Returns {more, notes}: whether a table is only part read, and lines for the log.
create or replace function iii._sweep() returns text
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
set enable_mergejoin = off set jit = off set lock_timeout = '1s' as $$
declare
    part record;
    low tid;
    high tid;
    notes text[] := '{}';
    added text[];
begin
    -- Workers share the positions, so the sweep is no faster or dearer with many of them.
    if not pg_try_advisory_xact_lock(iii._key('upkeep', 'sweep')) or exists (
        select from iii._sweep_positions where relation > ''
          and swept_at between clock_timestamp() - interval '1 s' and clock_timestamp()
    ) then
        return json_build_object('more', true, 'notes', notes);
    end if;

    for part in
        select relation, coalesce(pages, 8) as pages, routine, coalesce(next_page, 0) as page
        from (values ('_jobs', 128, '_sweep_jobs'), ('_dedupe', 8, '_sweep_keys'),
                     ('_unstarted', 4, '_sweep_unstarted'), ('_groups', 16, '_sweep_group_rows'),
                     ('_children', 16, '_sweep_children')) mended (relation, pages, routine)
             full join unnest(iii._tables_of_jobs()) owned (relation) using (relation)
             left join iii._sweep_positions using (relation)
    loop
        low := format('(%s,0)', part.page);
        high := format('(%s,0)', part.page + part.pages);
        if part.routine is not null then
            execute format('select array(select iii.%I($1, $2))', part.routine) into added using low, high;
            notes := notes || added;
        end if;
        if part.relation = any (iii._tables_of_jobs()) then
            execute format(
                'delete from iii.%1$I where ctid = any (array(select ctid from iii.%1$I '
                -- Spelled out, since a call for each row costs several times as much as its probes.
                'where ctid >= $1 and ctid < $2 and coalesce((select 1 from iii._jobs where id = job_id), '
                '(select 1 from iii._finished where id = job_id), '
                '(select 1 from iii.dead_letters where id = job_id)) is null for update skip locked))',
                part.relation) using low, high;
        end if;

        if (part.page + part.pages) * current_setting('block_size')::integer
           < pg_relation_size(format('iii.%I', part.relation)) then
            insert into iii._sweep_positions
            values (part.relation, part.page + part.pages, clock_timestamp())
            on conflict (relation) do update
            set next_page = excluded.next_page, swept_at = excluded.swept_at;
        elsif part.page > 0 then
            delete from iii._sweep_positions where relation = part.relation;
        end if;
    end loop;

    -- Last, since it may take queues' locks.
    notes := notes || array(select iii._sweep_workers());
    return json_build_object(
        'more', exists (select from iii._sweep_positions where relation > ''), 'notes', notes);
end $$;
