-- Under a publication, PostgreSQL refuses to delete from a table that has no replica identity. This
-- one can have no key, since a unique index would make producers wait for each other.
alter table iii._group_checks replica identity full;
