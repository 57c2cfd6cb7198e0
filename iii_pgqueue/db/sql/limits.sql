-- Concurrency, fair shares and rate limits. All of it runs under the queue's lock.

-- How many more slots a worker may take, when other workers hold some or are waiting for some.
-- Each is owed an equal share. With more workers than slots, the longest wait is owed the next.
create or replace function iii._fair_slots(
    concurrency integer, others jsonb, running integer, waiting_since bigint,
    out allowed integer, out free integer
)
language plpgsql as $$
declare
    share constant integer := concurrency / (select count(*) + 1 from jsonb_object_keys(others));
    overdue constant bigint := least(iii._micros(clock_timestamp()) - 100000,
                                     case when running = 0 then nullif(waiting_since, 0) end);
    owed integer;
begin
    select concurrency - running - sum(held),
           coalesce(sum(greatest(share - held, (held = 0 and since < overdue)::integer))
                    filter (where since is not null), 0)
    into free, owed
    from (select (value ->> 0)::integer, (value ->> 1)::bigint from jsonb_each(others)) o (held, since);
    allowed := greatest(least(free, greatest(free - owed, share - running)), 0);
end $$;

-- Stores a queue's holders, and wakes as many waiting workers as there are slots free.
create or replace function iii._write_slot_holders(
    latest iii._slot_holders, q text, holders jsonb, wake integer, rewind boolean default false
) returns void
language plpgsql as $$
begin
    with replaced as (delete from iii._slot_holders where queue = q and n = latest.n)
    insert into iii._slot_holders
    values (q, coalesce(latest.n, 0) + 1, coalesce(latest.rewinds, 0) + rewind::integer, holders);
    if wake > 0 then
        perform pg_notify('iii_' || key, q)
        from (select key from jsonb_each(holders) where value -> 1 <> 'null'
              order by value -> 0, value -> 1 limit wake) waiting;
    end if;
end $$;

-- A rate limit's window, plus 25 ms for the delay between a claim and its start.
create or replace function iii._rate_span(rate text) returns interval
language sql stable as $$
    select ('1 ' || split_part(rate, '/', 2))::interval + '25 ms'
$$;

-- How many jobs may start now, and when the oldest start leaves the window.
create or replace function iii._rate_allowance(
    config iii.queues, moment timestamptz,
    out allowed bigint, out total bigint, out frees_at timestamptz
)
language plpgsql as $$
declare
    span constant interval := iii._rate_span(config.rate_limit);
    oldest iii._starts;
begin
    total := coalesce((select s.total from iii._starts s where queue = config.name
                       order by at desc, s.total desc limit 1), 0);
    select * into oldest from iii._starts s where queue = config.name and at > moment - span
    order by at, s.total limit 1;
    allowed := greatest(split_part(config.rate_limit, '/', 1)::bigint
                        - coalesce(total - oldest.total + oldest.started, 0), 0);
    frees_at := coalesce(oldest.at, moment) + span;
end $$;

-- How many jobs a worker may start now. `limited` names what set that number, unless it was the
-- worker's own `room`. `free` is the slots that nobody holds, if other workers share the queue.
create or replace function iii._allowed_starts(
    config iii.queues, holders jsonb, w bigint, running integer, room integer, moment timestamptz,
    out slots integer, out limited text, out wake_at timestamptz, out free integer,
    out started_before bigint
)
language plpgsql as $$
declare
    others constant jsonb := coalesce(holders - w::text, '{}');
    r record;
begin
    if others = '{}' then
        slots := greatest(config.concurrency - running, 0);
    else
        r := iii._fair_slots(config.concurrency, others, running, (holders -> w::text ->> 1)::bigint);
        slots := r.allowed;
        free := r.free;
    end if;
    if slots <= room and room > 0 then
        limited := 'concurrency';
    end if;
    slots := least(slots, room);

    if config.name is null or config.paused or config.snoozed_until > moment then
        slots := 0;
        limited := 'paused';
        wake_at := case when not config.paused then config.snoozed_until end;
    elsif not pg_try_advisory_xact_lock_shared(iii._key('claims', '')) then
        -- A migration holds this lock while it waits for the running jobs to end.
        slots := 0;
        limited := 'migration';
        wake_at := moment + '100 ms';
    elsif config.rate_limit is not null then
        r := iii._rate_allowance(config, moment);
        started_before := r.total;
        if r.allowed <= slots and slots > 0 then
            slots := r.allowed;
            limited := 'rate';
            wake_at := r.frees_at;
        end if;
    end if;
end $$;

-- Records a claim of `got` jobs against the queue's rate limit and its slots. A worker's entry is
-- [slots held, since when it has waited for more]; 0 means that it waits, but holds some.
create or replace function iii._count_starts(
    config iii.queues, latest iii._slot_holders, w bigint, running integer, got integer,
    limited text, free integer, started_before bigint, moment timestamptz
) returns void
language plpgsql as $$
declare
    old constant jsonb := latest.holders -> w::text;
    new constant jsonb := case
        when limited = 'concurrency' then jsonb_build_array(running + got, case
            when running + got > 0 then 0
            when old -> 0 = '0' then (old ->> 1)::bigint
            else iii._micros(moment) end)
        when running + got > 0 then jsonb_build_array(running + got, null) end;
begin
    if got > 0 and config.rate_limit is not null then
        insert into iii._starts values (config.name, moment, got, started_before + got);
    end if;
    -- A busy worker replaces the jobs that it ends, so its entry seldom changes.
    if new is distinct from old and coalesce(config.name, latest.queue) is not null then
        perform iii._write_slot_holders(
            latest, coalesce(config.name, latest.queue),
            coalesce(latest.holders - w::text, '{}') || coalesce(jsonb_set('{}', array[w::text], new), '{}'),
            free - got);
    end if;
end $$;
