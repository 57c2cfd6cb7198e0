-- On the dead letter itself, since that outlasts its parent's records, and since a redrive and the
-- parent's next step must meet at one row's lock.
alter table iii.dead_letters add final boolean not null default false;
comment on column iii.dead_letters.final is
    'Whether a workflow has gone on past its failure, so that it can''t be redriven.';
