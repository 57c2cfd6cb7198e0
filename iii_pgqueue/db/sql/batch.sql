-- Jobs of several functions, queues or options, added all or none.

-- `calls` is a JSON array of the arguments of iii._add_jobs. Returns null, or JSON:
-- {"existing": {id: the job that has its dedupe key}}, or a refusal with the place of its "call".
-- Like iii._insert, it waits for a migration first, and raises no refusal.
create or replace function iii._insert_all(calls text) returns text
language plpgsql as $$
declare
    c jsonb;
    place integer := 0;
    answer jsonb;
    ids text[];
    holders text[];
begin
    lock table iii.queues in access share mode;
    begin
        -- As json, since jsonb holds no more than 256 MiB.
        for c in select json_array_elements(calls::json) loop
            answer := iii._add_jobs(c ->> 0, c ->> 1, c ->> 2, c ->> 3, c ->> 4, c ->> 5, c ->> 6);
            if answer ? 'refused' then
                raise sqlstate 'II001';
            elsif answer ? 'existing' then
                ids := array_append(ids, c ->> 2);
                holders := array_append(holders, answer ->> 'existing');
            end if;
            place := place + 1;
        end loop;
    exception when sqlstate 'II001' then
        if answer ->> 'refused' is null then
            raise;
        end if;
        -- Leaving the block has undone the earlier calls, and nothing else of the caller's.
        return answer || jsonb_build_object('call', place);
    end;
    return case when ids is not null then
        json_build_object('existing', json_object(ids, holders)) end;
end $$;
