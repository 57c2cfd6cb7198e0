-- An enqueue that waited for this migration's locks goes on with the body of iii._insert that it
-- began with, which is release 0.1's. These give that body the names that it uses. Their comment
-- keeps `migrate` from dropping them; the next revision can.

create or replace view iii._knocks as select queue, group_key from iii._group_checks;
comment on view iii._knocks is 'Kept by a revision.';

do $$
declare
    given record;
begin
    for given in select grantee, privilege_type from pg_class, aclexplode(relacl)
                 where oid = 'iii._group_checks'::regclass and privilege_type = 'INSERT' loop
        execute format('grant insert on iii._knocks to %s',
                       case given.grantee when 0 then 'public' else given.grantee::regrole::text end);
    end loop;
end $$;

create or replace function iii._ring(queue text) returns void
language plpgsql as $$
begin
    perform iii._notify_if_idle(queue);
end $$;
comment on function iii._ring is 'Kept by a revision.';

-- That body doesn't say whose key it takes, so it shares any function's, as it always did.
create or replace function iii._take_key(q text, k text, job uuid, seconds float8) returns uuid
language plpgsql as $$
begin
    return iii._take_dedupe_key(
        q, coalesce((select max(function_id) from iii._dedupe where queue = q and key = k), ''), job,
        jsonb_strip_nulls(jsonb_build_object('dedupe_key', k, 'dedupe_for', seconds)), null, null);
end $$;
comment on function iii._take_key is 'Kept by a revision.';
