-- How the queues are doing. The command line, the dashboard and the metrics all read these.
-- Nothing here writes or locks a row, so it works for a read-only role and on a replica.

create or replace function iii._report_queues() returns text
language plpgsql stable set jit = off as $$
declare
    report text;
begin
    -- Unlike RETURN or SELECT INTO, EXECUTE may scan in parallel.
    execute $query$
        with reported as materialized (select * from iii._troubles())
        select json_agg(r order by queue) from (
            select queue, scheduled, queued, running, retrying, suspended, dead,
                   extract(epoch from oldest_queued_age)::float8 as oldest_queued_age, paused,
                   case when snoozed_until > statement_timestamp() then snoozed_until end
                       as snoozed_until,
                   to_jsonb(q) - '{name,paused,snoozed_until}'::text[] as settings,
                   (select count(*) from iii._live_workers where name = any (queues)) as workers,
                   (select count(distinct group_key) from iii.dead_letters
                    where queue = name and holds_group) as held_groups,
                   array(select json_build_object('function_id', w ->> 0, 'jobs', sum((w -> 1)::bigint))
                         from jsonb_array_elements(waiting) w
                         where not exists (select from iii._live_workers
                                           where name = any (queues) and w ->> 0 = any (functions))
                         group by w ->> 0 order by w ->> 0) as unhandled,
                   array(select iii._trouble_json(t.name, kind, reason, since, jobs) from reported t
                         where q.name = any (t.queues) order by since, t.name) as troubles
            from iii._queue_stats join iii.queues q on name = queue) r
    $query$ into report;
    return report;
end $$;

create or replace function iii._report_basics() returns text
language sql stable as $$
    select json_build_object(
        'database', current_database(),
        'queues', array(select name from iii.queues order by name),
        'writable', current_setting('transaction_read_only') = 'off'
                    and has_table_privilege('iii._audit', 'insert'))::text
$$;

-- What `doctor` asks of the server. Without pg_read_all_stats, another role's session shows how
-- many transactions old its snapshot is, but not when it began.
create or replace function iii._report_server() returns text
language sql stable as $$
    select json_build_object(
        'version', split_part(current_setting('server_version'), ' ', 1),
        'database', current_database(),
        'role', current_user,
        'replica', pg_is_in_recovery(),
        'switched_off', array(
            select name from unnest('{autovacuum,fsync,synchronous_commit}'::text[]) name
            where current_setting(name) = 'off'),
        'snapshots', array(
            select to_json(s) from (
                select 'session', pid::text, concat_ws(', ', usename, nullif(application_name, ''), state),
                       xact_start, greatest(age(backend_xmin), age(backend_xid))
                from pg_stat_activity
                where (datname = current_database() or datname is null) and pid <> pg_backend_pid()
                  and backend_type is distinct from 'autovacuum worker'
                union all
                select 'prepared transaction', gid, owner, prepared, age(transaction)
                from pg_prepared_xacts where database = current_database()
                union all
                select 'replication slot', slot_name, slot_type, null, age(xmin)
                from pg_replication_slots
            ) held (kind, name, detail, since, transactions),
            lateral (select kind, name, detail, transactions,
                            extract(epoch from statement_timestamp() - since)::float8 as seconds) s
            where held.transactions is not null order by held.transactions desc, since limit 20),
        'tables', array(
            select json_build_object('name', relname, 'live', n_live_tup, 'dead', n_dead_tup,
                                     'bytes', pg_relation_size(relid))
            from pg_stat_user_tables where schemaname = 'iii' order by relname))::text
$$;
