-- Where PUBLIC may not execute functions, a release's new routines would stop every role that ran
-- the old ones. So those roles get the new ones too. The tables' own grants still decide what they
-- can read or change. upgrade.sql has noted which routines there were, and who could run them.
do $grants$
declare
    before constant jsonb := nullif(current_setting('iii.routines_before', true), '');
    missing record;
begin
    for missing in
        select p.oid::regprocedure as routine, grantee::oid
        from pg_catalog.pg_proc p, jsonb_array_elements_text(before -> 'grantees') grantee
        where pronamespace = 'iii'::regnamespace and not (before -> 'names') ? proname::text
    loop
        execute format('grant execute on routine %s to %s', missing.routine,
                       case missing.grantee when 0 then 'public' else missing.grantee::regrole::text end);
    end loop;
end $grants$;
