"""The only code that speaks SQL. The queue's rules are the routines in `sql/`."""
