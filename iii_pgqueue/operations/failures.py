"""Failing queues and their errors, in words."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence

from iii_pgqueue.db.reports import Row
from iii_pgqueue.operations.wording import counted

_CONTEXT = 24


def is_failing(failures: Row) -> bool:
    """`failures` is a row of `Reports.failures`."""
    return bool(2 * failures["failed"] >= failures["ended"])


def failure_rate(failures: Row) -> str:
    failed, ended = failures["failed"], failures["ended"]
    if ended == 1:
        return "its last job failed"
    return f"{'all' if failed == ended else failed} of its last {counted(ended, 'job')} failed"


def told_apart(errors: Sequence[str], width: int) -> list[str]:
    """Each error on one line, cut to about `width`, but never where it parts from the others."""
    lines = [" ".join(error.split()) for error in errors]
    places = _partings(lines, width // 2 - _CONTEXT)
    return [_cut(line, width, places[line]) for line in lines]


def shared_starts(lines: Sequence[str]) -> list[int]:
    """How much of each line, in whole words, is a long start that another line has too."""
    places = _partings(lines, 2 * _CONTEXT)
    return [line.rfind(" ", 0, max(places[line], default=0)) + 1 for line in lines]


def _partings(lines: Sequence[str], least: int) -> dict[str, set[int]]:
    """For each line, where it parts from the others that share at least `least` characters."""
    ordered = sorted(set(lines))
    places: dict[str, set[int]] = {line: set() for line in ordered}
    for n, line in enumerate(ordered):
        for other in ordered[n + 1 :]:
            shared = _shared_length(line, other)
            if shared < least:
                break  # those that sort later share no more
            places[line].add(shared)
            places[other].add(shared)
    return places


def _shared_length(one: str, other: str) -> int:
    return bisect(range(1, len(one) + 1), False, key=lambda n: one[:n] != other[:n])


def _cut(line: str, width: int, places: set[int]) -> str:
    """Keeps the start, the end, where errors tend to name their cause, and each of `places`."""
    if len(line) <= width:
        return line
    spans = [(0, width // 2), (len(line) - (_CONTEXT if places else width // 2), len(line))]
    spans += [(max(place - 2 * _CONTEXT, 0), place + 2 * _CONTEXT) for place in places]
    kept, end = "", 0
    for low, high in sorted(spans):
        if high > end:
            kept += (" … " if low > end else "") + line[max(low, end) : high]
            end = high
    return kept
