-- Takes the locks that a change of schema needs, beside busy workers and producers. It holds the
-- claims, so that the transactions of running jobs come to an end and no new ones begin.
do $upgrade$
declare
    protocol constant integer := {protocol};
    deadline constant timestamptz := clock_timestamp() + make_interval(secs => {wait_seconds});
    tables text;
    views text;
    stored_protocol integer;
    obstacle text;
begin
    select string_agg(oid::regclass::text, ', ') filter (where relkind = 'r'),
           string_agg(oid::regclass::text, ', ') filter (where relkind = 'v')
    into tables, views from pg_catalog.pg_class where relnamespace = 'iii'::regnamespace;
    if not exists (select from pg_catalog.pg_tables where schemaname = 'iii' and tablename = 'queues') then
        return;
    end if;

    -- For grants.sql.
    perform set_config('iii.routines_before', json_build_object(
        'names', array_agg(distinct proname),
        'grantees', array_remove(array_agg(distinct grantee), null))::text, true)
    from pg_catalog.pg_proc
         left join aclexplode(coalesce(proacl, acldefault('f', proowner))) on true
    where pronamespace = 'iii'::regnamespace;

    -- This mode stops nobody but autovacuum, which gives way only to a wait of a second or more.
    perform set_config('lock_timeout', greatest({wait_seconds} * 1000, 1)::bigint::text, true);
    execute 'lock table ' || tables || ' in share update exclusive mode';
    perform pg_advisory_xact_lock(iii._key('claims', ''));
    if to_regprocedure('iii._protocol()') is null then
        -- Workers of the first release don't know that lock, but they claim under these.
        perform pg_advisory_xact_lock(iii._key('queue', name)) from (select name from iii.queues order by 1) q;
    else
        stored_protocol := iii._protocol();
    end if;

    -- Each wait is well under `deadlock_timeout`, so that we give way before another is aborted.
    perform set_config('lock_timeout', '100ms', true);
    loop
        begin
            obstacle := null;
            if stored_protocol is distinct from protocol then
                -- Old workers can't report these jobs afterwards. A silent worker's are taken back.
                select format('job %s was still running', id) into obstacle from iii._jobs
                where worker in (select h.worker from iii._heartbeats h
                                 where seen_at > clock_timestamp() - interval '10 s') limit 1;
            end if;
            if obstacle is null then
                -- Producers read this table first, so from here on they queue up behind us.
                lock table iii.queues in access exclusive mode;
                execute 'lock table ' || concat_ws(', ', views, tables) || ' in access exclusive mode';
                return;
            end if;
        exception when lock_not_available or deadlock_detected then
            perform pg_stat_clear_snapshot();
            select format('the transaction of session %s (%s) kept the schema locked', pid,
                          concat_ws(', ', usename, nullif(application_name, ''), state))
            into obstacle
            from pg_locks left join pg_stat_activity using (pid) join pg_class c on c.oid = relation
            where relnamespace = 'iii'::regnamespace and pid is distinct from pg_backend_pid()
              and granted and database = (select oid from pg_database where datname = current_database())
            order by xact_start limit 1;
        end;
        if clock_timestamp() > deadline then
            raise exception using errcode = 'lock_not_available', message = format(
                '%s after %s seconds, so nothing was changed; let it end, or wait longer with --wait',
                coalesce(obstacle, 'other transactions kept the schema locked'), {wait_seconds});
        end if;
        perform pg_sleep(0.02 + random() * 0.2);
    end loop;
end $upgrade$;
