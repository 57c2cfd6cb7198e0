-- Signals that operators send, which the audit log records.

-- An operator's signal for one wait of a job. Returns `sent`, `late` if that wait is over, or
-- `duplicate`: a second signal would be kept, and answer a later wait that nobody has seen.
create or replace function iii._answer_wait(
    job uuid, step text, step_occurrence integer, body text, actor text
) returns text
language plpgsql set enable_seqscan = off set jit = off as $$
begin
    perform pg_advisory_xact_lock(iii._key('answer', job::text));
    if exists (select from iii._signals where job_id = job and name = step and not taken) then
        return 'duplicate';
    elsif not exists (select from iii._steps
                      where job_id = job and name = step and occurrence = step_occurrence
                        and kind = 'wait_for' and finished_at is null
                        and (deadline <= clock_timestamp()) is not true) then
        return 'late';
    end if;
    return case iii._signal_as(job, step, body, null, actor) when 'sent' then 'sent' else 'late' end;
end $$;

-- _send_signal, for an operator. The audit log gets the signal's name, and never its data.
create or replace function iii._signal_as(job uuid, step text, body text, key text, actor text)
returns text
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    answer constant text := iii._send_signal(job::text, step, body, key);
begin
    insert into iii._audit (actor, action, queue, job_id, detail)
    select actor, 'signal', queue, id, jsonb_build_object('signal', step)
    from iii.job_status where id = job and answer = 'sent';
    return answer;
end $$;
