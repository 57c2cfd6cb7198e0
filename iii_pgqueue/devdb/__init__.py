"""A private local PostgreSQL server, for `iii-pg dev`, the demo and tests."""
