"""The only code that speaks SQL: connections, migrations, and a typed function for each routine.

The queue's rules are the routines in `sql/`. Nothing outside this package names one, or knows the
form of its arguments and its answer.
"""
