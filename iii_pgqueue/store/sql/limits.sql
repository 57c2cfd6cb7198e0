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
create or replace function iii._write_ledger(
    latest iii._ledger, q text, holders jsonb, wake integer, rewind boolean default false
) returns void
language plpgsql as $$
begin
    with replaced as (delete from iii._ledger where queue = q and n = latest.n)
    insert into iii._ledger
    values (q, coalesce(latest.n, 0) + 1, coalesce(latest.rewinds, 0) + rewind::integer, holders);
    if wake > 0 then
        perform pg_notify('iii_' || key, q)
        from (select key from jsonb_each(holders) where value -> 1 <> 'null'
              order by value -> 0, value -> 1 limit wake) waiting;
    end if;
end $$;

-- It is a little long, since a handler begins a moment after its claim.
create or replace function iii._rate_window(config iii.queues) returns interval
language sql stable as $$
    select ('1 ' || split_part(config.rate_limit, '/', 2))::interval + '25 ms'
$$;

-- How many jobs may start now, and when the oldest start leaves the window.
create or replace function iii._rate_allowance(
    config iii.queues, moment timestamptz,
    out allowed bigint, out total bigint, out frees_at timestamptz
)
language plpgsql as $$
declare
    span constant interval := iii._rate_window(config);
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
