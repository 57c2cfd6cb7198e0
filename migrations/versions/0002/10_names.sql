-- Plain names for private tables and columns.

alter table iii._knocks rename to _group_checks;
alter index iii._knocks_order rename to _group_checks_order;
alter table iii._ledger rename to _slot_holders;
alter index iii._ledger_pkey rename to _slot_holders_pkey;
alter table iii._jobs rename lapses to lost_connections;
alter table iii._workers rename keeper to supervisor;

-- A view that is replaced must keep its columns' names, so these are renamed first.
alter view if exists iii._all_jobs rename place to source;
alter view if exists iii._live_workers rename keeper to supervisor;

-- The version of the worker's calls. See iii._protocol.
alter table iii._workers add protocol integer not null default 1;
