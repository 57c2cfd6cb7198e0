-- Citus commits a transaction that wrote to a single node in one phase: the node first, and then
-- the coordinator, where the queue is. A crash between the two would keep a job's writes and run it
-- again, or keep a producer's writes and lose its job.
--
-- It uses two phases once the transaction has also written to a coordinator's table that it manages.
-- So each write to the queue's tables makes such a write, to a table that stays empty. A database
-- without Citus has neither that table nor the triggers.

create or replace function iii._use_two_phases() returns trigger
language plpgsql security definer set search_path = pg_catalog as $$
begin
    delete from iii._two_phases;
    perform set_config('iii.two_phases', 'on', true);
    return null;
end $$;

create or replace function iii.set_up_citus() returns void
language plpgsql as $$
declare
    propagation constant text := current_setting('citus.enable_ddl_propagation');
    target regclass;
begin
    if to_regclass('iii._two_phases') is null then
        perform set_config('citus.enable_ddl_propagation', 'on', true);
        create table iii._two_phases (id integer primary key);
        perform pg_catalog.citus_add_local_table_to_metadata('iii._two_phases');
        perform set_config('citus.enable_ddl_propagation', propagation, true);
    end if;
    for target in
        select oid from pg_catalog.pg_class c
        where relnamespace = 'iii'::regnamespace and relkind = 'r'
          and relname !~ '^(_two_phases|_command_probe|alembic_version)'
          and not exists (select from pg_catalog.pg_trigger
                          where tgrelid = c.oid and tgname = '_use_two_phases')
    loop
        execute format($trigger$
            create trigger _use_two_phases before insert or update or delete on %s
            when (pg_catalog.current_setting('iii.two_phases', true) is distinct from 'on')
            execute function iii._use_two_phases()$trigger$, target);
    end loop;
end $$;

comment on function iii.set_up_citus is
    'Makes Citus commit in two phases whenever a transaction writes to the queue. Safe to repeat.';

do $$
begin
    if to_regclass('pg_catalog.pg_dist_node') is not null then
        if exists (select from pg_catalog.pg_dist_node where groupid <> 0) then
            perform iii.set_up_citus();
        end if;
    end if;
end $$;
