-- Small pieces that the other routines share.
--
-- Our SQLSTATEs: II001 a refusal whose message is for the user, II002 a lost claim,
-- II003 a worker that was presumed dead, II004 a handler's own COMMIT, II005 an unknown queue,
-- II006 a worker of another protocol, II007 a mistake in a workflow's code.
--
-- Locks are taken in one order: worker, job rows, state keys, then queues by name. Nothing waits
-- for long while it holds a queue's lock.
--
-- Routines on the hot path pin their plans with settings, because _jobs swings from empty to
-- millions between two ANALYZEs. The settings reach whatever they call.

-- The version of the calls that workers make. Raise it, here and in db/schema.py, for any change
-- that a worker of the last release would get wrong. A new key in a JSON answer is not one.
create or replace function iii._protocol() returns integer
language sql immutable as $$
    select 2
$$;

-- The advisory lock key of one named thing.
create or replace function iii._key(kind text, name text) returns bigint
language sql immutable as $$
    select hashtextextended('iii ' || kind || ' ' || name, 0)
$$;

-- Workers hold times as microseconds since 1970, which no session setting can change.
create or replace function iii._micros(moment timestamptz) returns bigint
language sql stable as $$
    select (extract(epoch from moment) * 1000000)::bigint
$$;

create or replace function iii._moment(micros bigint) returns timestamptz
language sql stable as $$
    select timestamptz 'epoch' + micros * interval '1 microsecond'
$$;

create or replace function iii._uuid7() returns uuid
language sql volatile as $$
    select (lpad(to_hex(iii._micros(clock_timestamp()) / 1000), 12, '0') || '7'
            || substr(replace(gen_random_uuid()::text, '-', ''), 14))::uuid
$$;

-- A session belongs to the role that logged in, so a role taken with SET ROLE may not end it.
create or replace function iii._terminate_as_login(pids integer[]) returns void
language plpgsql set role = 'none' as $$
begin
    perform pg_terminate_backend(pid) from unnest(pids) pid;
end $$;

-- Ends the transactions that hold these advisory locks, which is how a frozen worker's row locks
-- are freed. It works through a pooler, and needs only the same role.
create or replace function iii._terminate(keys bigint[]) returns void
language plpgsql as $$
declare
    pids constant integer[] := array(
        select pid from pg_locks
        where locktype = 'advisory' and objsubid = 1 and granted and pid <> pg_backend_pid()
          and database = (select oid from pg_database where datname = current_database())
          and (classid::bigint << 32 | objid::bigint) = any (keys));
begin
    begin
        perform pg_terminate_backend(pid) from unnest(pids) pid;
    exception when insufficient_privilege then
        perform iii._terminate_as_login(pids);
    end;
exception when insufficient_privilege then
    raise warning 'iii: may not end the transaction of a worker that runs as another role';
end $$;
