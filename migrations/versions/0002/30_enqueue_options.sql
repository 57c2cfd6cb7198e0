-- Dedupe keys belong to a function and may last until their job ends. Jobs may expire.

-- A key whose job was purged has no known function. It gets '', which holds it for all of them.
alter table iii._dedupe
    add function_id text collate "C" not null default '',
    add until_finished boolean not null default false;
update iii._dedupe d set function_id = coalesce(
    (select function_id from iii._jobs where id = d.job_id),
    (select function_id from iii._finished where id = d.job_id),
    (select function_id from iii.dead_letters where id = d.job_id), '');
alter table iii._dedupe
    alter function_id drop default,
    drop constraint _dedupe_pkey,
    add primary key (queue, key, function_id);

-- When a claim first found the row locked by a duplicate's open transaction.
alter table iii._unstarted add put_off_at timestamptz;
create index _unstarted_put_off on iii._unstarted (put_off_at) where put_off_at is not null;

-- When the job is cancelled unless it has started. Its first claim clears this.
alter table iii._jobs add expires_at timestamptz;
create index _jobs_expiry on iii._jobs (expires_at) where expires_at is not null;
