"""Runs jobs. `Worker` is one process's threads; `Supervisor` runs such processes."""
