-- Logical replication copies rows but no sequence, so after a cutover ours would hand out numbers
-- that are already in use: a FIFO job would sort before older ones, and audit ids would collide.
--
-- So a sequence is moved up to the clock, in microseconds, before it is used. No number is ever ahead
-- of the clock, so each new one is above all that any server gave out before.

-- Call this before taking numbers whose order matters. It nearly always does nothing.
create or replace function iii._keep_up_with_clock(numbers regclass) returns void
language plpgsql as $$
begin
    if coalesce(pg_sequence_last_value(numbers), 0) < iii._micros(clock_timestamp()) - 1000000 then
        perform iii._advance_sequences();
    end if;
end $$;

-- It has the owner's rights because `setval` needs a grant that producers don't have.
create or replace function iii._advance_sequences() returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp set lock_timeout = 0 as $$
declare
    numbers regclass;
begin
    -- One at a time, or a slower caller could set a sequence back.
    perform pg_advisory_xact_lock(iii._key('sequences', ''));
    foreach numbers in array '{iii._job_seq, iii._audit_id_seq}'::regclass[] loop
        if coalesce(pg_sequence_last_value(numbers), 0) < iii._micros(clock_timestamp()) - 1000000 then
            perform setval(numbers, iii._micros(clock_timestamp()));
        end if;
    end loop;
    -- Rolling this block back frees the lock now, not at the caller's commit. It undoes no `setval`.
    raise sqlstate 'II000';
exception when sqlstate 'II000' then
    null;
end $$;

create or replace function iii._before_audit() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    perform iii._keep_up_with_clock('iii._audit_id_seq');
    return null;
end $$;

create or replace trigger _before_audit before insert on iii._audit
for each statement execute function iii._before_audit();
