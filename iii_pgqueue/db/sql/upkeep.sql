-- Deletes one small batch of whatever has expired. Returns whether more may be waiting.
create or replace function iii._purge() returns text
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
set enable_mergejoin = off set jit = off set lock_timeout = '1s' as $$
declare
    batch constant integer := 2000;
    config iii.queues;
    before timestamptz;
    ids uuid[];
    gone integer;
    more boolean := false;
begin
    if not pg_try_advisory_xact_lock(iii._key('upkeep', '')) then
        return false;
    end if;
    for config in select * from iii.queues loop
        -- Hours, since a day's length depends on the session's time zone.
        before := clock_timestamp() - config.keep_completed_days * interval '24 hours';
        with expired as (
            delete from iii._finished where ctid = any (array(
                select ctid from iii._finished where queue = config.name and finished_at < before
                order by finished_at limit batch))
            returning id)
        select array_agg(id) into ids from expired;
        if ids is not null then
            delete from iii._failures where job_id = any (ids);
            delete from iii._steps where job_id = any (ids);
            more := more or cardinality(ids) = batch;
        end if;

        before := clock_timestamp() - coalesce(iii._rate_window(config) * 2, '0');
        delete from iii._starts where ctid = any (array(
            select ctid from iii._starts where queue = config.name and at < before limit batch));
        get diagnostics gone = row_count;
        more := more or gone = batch;
    end loop;

    before := clock_timestamp();
    delete from iii._dedupe where ctid = any (array(
        select ctid from iii._dedupe where expires_at < before limit batch for update skip locked));
    get diagnostics gone = row_count;
    return more or gone = batch;
end $$;
