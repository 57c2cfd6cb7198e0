"""Carries a task's arguments and result through JSON, by their annotations."""
