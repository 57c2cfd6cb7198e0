-- How far the sweep has read each table. There is a row only while it is part way through one.
create table iii._sweep_positions (
    relation text collate "C" primary key,
    next_page bigint not null,
    swept_at timestamptz not null
);
