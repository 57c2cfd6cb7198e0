-- What each worker says about itself. See iii._worker_status.
alter table iii._heartbeats add status jsonb not null default '{}';
