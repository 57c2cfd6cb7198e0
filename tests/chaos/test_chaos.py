"""A short chaos run, and proof that its checker can fail."""

import pytest

from chaos.havoc import FAULTS
from chaos.run import deal, run

pytestmark = pytest.mark.timeout(300)


def test_a_short_run_with_every_kind_of_fault(tmp_path):
    assert run(tmp_path, 5000, deal(len(FAULTS), seed=1), seed=1) == []


def remove_fencing(db):
    """In this database only, an attempt commits whether or not it still has its claim."""
    for routine in ("iii._end_jobs", "iii._check_claim"):
        source = db.value("select pg_get_functiondef(%s::regproc)", routine)
        assert "raise exception" in source
        db.rows(source.replace("raise exception", "raise debug"))
    # Nor is a rerun recorded.
    db.rows("""create function hide() returns trigger language plpgsql as 'begin return null; end';
               create trigger hide before insert on iii._reruns
               for each row execute function hide()""")


def test_the_checker_fails_without_fencing(tmp_path):
    faults = ["take_claims"] * 3
    assert run(tmp_path, 3000, faults, 1) == []
    problems = run(tmp_path, 3000, faults, 1, remove_fencing, patience=2)
    assert any("a state write is missing or doubled" in problem for problem in problems)
    assert any("more often than is recorded" in problem for problem in problems)


def drop_wake_ups(db):
    """In this database only, no parent hears that a child has ended."""
    db.rows("""create function drop_it() returns trigger language plpgsql
               as 'begin return null; end';
               create trigger drop_it before insert on iii._wait_checks
               for each row when (new.step is not null) execute function drop_it()""")


def test_the_checker_fails_when_wake_ups_are_dropped(tmp_path):
    problems = run(tmp_path, 600, ["deploy"], 1, drop_wake_ups, patience=1)
    assert any("in a workflow, a job was left suspended" in problem for problem in problems)
