"""The claim cursor, given the answers that a database would send."""

from types import SimpleNamespace

from iii_pgqueue.worker.cursor import Cursor


def advance(cursor, began, snapshot, newest=None, **answer):
    cursor.positions()
    usual = {"rewinds": 0, "last": None, "arrivals": None, "resume": None, "grouping": None}
    return cursor.advance(SimpleNamespace(snapshot=snapshot, **usual | answer), began, newest)


def test_it_starts_at_the_front_and_resumes_after_the_last_job_taken():
    cursor = Cursor()
    assert cursor.positions()[0] == [(0, 0, 0)]
    advance(cursor, 1000, "10:10:10:", last=(0, 500, 7))
    assert cursor.positions()[0] == [(0, 500, 7)]
    assert not advance(cursor, 2000, "11:11:11:")
    assert cursor.positions()[0] == [(0, 2000, 0)]


def test_it_goes_back_for_a_transaction_that_commits_late():
    cursor = Cursor()
    advance(cursor, 1000, "10:10:10:")
    advance(cursor, 2000, "12:11:11:")  # 11 began after the claim at 1000
    assert not advance(cursor, 3000, "13:11:13:11")
    assert cursor.since == 3000
    assert advance(cursor, 4000, "14:14:14:")
    assert cursor.since == 1000


def test_a_seq_is_visible_once_every_older_transaction_has_ended():
    cursor = Cursor()
    advance(cursor, 1000, "12:11:11:", newest=50)
    advance(cursor, 2000, "13:11:13:11", newest=60)
    assert cursor.visible_seq == 0
    advance(cursor, 3000, "15:14:14:", newest=70)
    assert (cursor.visible_seq, cursor.unseen) == (60, None)


def test_a_long_transaction_is_an_exception_to_the_visible_seq():
    cursor = Cursor()
    advance(cursor, 1000, "10:10:10:", newest=50)
    advance(cursor, 2000, "12:11:11:", newest=60)
    advance(cursor, 900_000, "13:11:13:11", newest=70)
    assert (cursor.visible_seq, cursor.unseen) == (70, {11: 50})


def test_priorities_are_sent_highest_first_and_a_few_at_a_time():
    cursor = Cursor()
    arrivals = [(priority, 100, 0) for priority in range(1, 101)]
    advance(cursor, 1000, "10:10:10:", arrivals=arrivals, last=(100, 100, 1))
    positions, lowest = cursor.positions()
    assert ([each[0] for each in positions], lowest) == ([100, 99, 98, 97], 97)
    assert advance(cursor, 2000, "11:11:11:")  # those were empty, and lower ones remain
    assert cursor.positions()[0][0][0] == 96


def test_it_rewinds_when_jobs_were_put_back():
    cursor = Cursor()
    advance(cursor, 1000, "10:10:10:")
    assert advance(cursor, 2000, "11:11:11:", rewinds=1)
    assert cursor.positions()[0] == [(0, 0, 0)]
