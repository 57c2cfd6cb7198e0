-- A deleted queue's finished jobs stay for as long as its settings said.
create table iii._deleted_queues (
    name text collate "C" primary key,
    keep_completed_days integer
);
