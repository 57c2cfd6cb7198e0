"""Administration: migrations and a local PostgreSQL."""
