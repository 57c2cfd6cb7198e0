-- Makes the schema's routines and views those of this release.
do $install$
declare
    -- In order: [kind, name, statement]. No two routines have one name.
    definitions constant text[] := {definitions};
    definition text[];
    old oid;
    new oid;
    given record;
    gone record;
    dropped boolean := true;
begin
    foreach definition slice 1 in array definitions loop
        select oid into old from pg_proc
        where definition[1] in ('function', 'procedure') and pronamespace = 'iii'::regnamespace
          and proname = definition[2];
        begin
            execute definition[3];
        exception when invalid_function_definition then
            -- Its return type or an argument's name has changed, which REPLACE can't do.
            if old is null then
                raise;
            end if;
            execute format('alter routine %s rename to %I', old::regprocedure, '_replaced_' || old);
            execute definition[3];
        end;
        select oid into new from pg_proc
        where pronamespace = 'iii'::regnamespace and proname = definition[2] and oid <> old;
        continue when new is null;

        -- The new one takes over the name and the grants. Views use the old one until their turn.
        if (select proname from pg_proc where oid = old) = definition[2] then
            execute format('alter routine %s rename to %I', old::regprocedure, '_replaced_' || old);
        end if;
        execute format('revoke all on routine %s from public', new::regprocedure);
        for given in select grantee from pg_proc, aclexplode(coalesce(proacl, acldefault('f', proowner)))
                     where oid = old loop
            execute format('grant execute on routine %s to %s', new::regprocedure,
                           case given.grantee when 0 then 'public' else given.grantee::regrole::text end);
        end loop;
    end loop;

    -- Drop what this release no longer has. One may use another, so it takes several passes. What an
    -- object of the application's depends on is left.
    while dropped loop
        dropped := false;
        for gone in
            select kind, target from (
                select 'routine', proname::text, oid::regprocedure::text, obj_description(oid, 'pg_proc')
                from pg_proc where pronamespace = 'iii'::regnamespace
                union all
                select 'view', relname, oid::regclass::text, obj_description(oid, 'pg_class')
                from pg_class where relnamespace = 'iii'::regnamespace and relkind = 'v'
            ) present (kind, name, target, note)
            where name <> all (definitions[:][2:2]) and note is distinct from 'Kept by a revision.'
        loop
            begin
                execute format('drop %s %s', gone.kind, gone.target);
                dropped := true;
            exception when dependent_objects_still_exist then
                null;
            end;
        end loop;
    end loop;
end $install$;
