"""Circles of waits that no single suspension can see, and that `doctor` reports."""

import pytest

from iii_pgqueue import current_job
from iii_pgqueue.operations.doctor import examine


@pytest.fixture
def start(iii, db):
    """Each route is a job's group, then its child's, and so on. None is a standard queue."""
    db.declare(lane={"type": "fifo", "message_group_field": "g"})

    def call_of(route):
        return hop.using(queue="lane" if route[0] else "default").bind(
            {"g": route[0], "rest": route[1:]}
        )

    @iii.function("hop", "lane")
    def hop(order):
        if order["rest"] == ["signal"]:
            current_job().wait_for("never")
        elif order["rest"]:
            current_job().call("next", call_of(order["rest"]))

    iii.function("so that the default queue is served")(lambda _: None)

    def start(*routes):
        receipts = iii.enqueue_all(map(call_of, routes))
        iii.run(burst=True)
        return receipts

    return start


def problems(db):
    found = [each for each in examine(db.url, None) if each.check == "workflows"]
    assert found
    return [each for each in found if each.level == "problem"]


@pytest.mark.parametrize(
    "routes",
    [
        ["ab", "ba"],
        ["ab", "bc", "ca"],
        [["a", None, None, "b"], ["b", None, "a"]],
        ["acb", "ba"],  # by way of a child that is itself at the front
    ],
)
def test_a_circle_is_reported_and_the_advice_ends_it(iii, db, start, routes):
    receipts = start(*map(list, routes))
    (bystander,) = start(["z", "a"])
    (problem,) = problems(db)
    assert all(each in problem.message for each in receipts) and bystander not in problem.message
    assert "in group " in problem.message
    assert iii.cancel(problem.advice.split("`")[1].split()[-1])
    iii.run(burst=True)
    assert (problems(db), db.count("iii.job_status where finished_at is null")) == ([], 0)


def test_a_line_of_waits_is_no_circle(db, start):
    receipts = start(["a", "b"], ["b", "c"], ["c", "signal"])
    assert ({*map(db.status, receipts)}, problems(db)) == ({"suspended"}, [])


def test_many_circles_are_cut_short(db, start):
    start(*[[f"{a}{n}", f"{b}{n}"] for n in range(12) for a, b in ("ab", "ba")])
    messages = [each.message for each in problems(db)]
    assert (len(set(messages)), messages[-1]) == (11, "more jobs wait in circles")
