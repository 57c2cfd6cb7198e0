-- One job, for the client. Producers of older releases call these.

create or replace function iii._job(receipt text) returns text
language plpgsql stable set enable_seqscan = off set jit = off as $$
begin
    return (select (to_jsonb(j) || jsonb_strip_nulls(
                        jsonb_build_object('awaited', iii._awaited(id, queue))))::text
            from iii.job_status j where id = receipt::uuid);
end $$;

-- What `wait` polls: the payload stays behind.
create or replace function iii._outcome(receipt text) returns text
language plpgsql stable set enable_seqscan = off set jit = off as $$
begin
    return (select json_build_array(status, result, last_error)::text
            from iii.job_status where id = receipt::uuid);
end $$;
