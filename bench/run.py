"""Time iii-pgqueue beside other queues, and print a Markdown table.

Every measurement has a fresh process and a fresh database, on one server with fsync on.
A drain is timed from the first handler's start to the last one's end, so start-up counts for
nobody. Full-size comparisons are merged into bench/results.json and drawn in docs/performance.svg.
"""

import argparse
import contextlib
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import chart
import report
import servers
from measure import MeasurementError, in_fresh_process
from rows import ROWS

CHART = Path(__file__).resolve().parent.parent / "docs" / "performance.svg"


def note(message):
    print(message, file=sys.stderr, flush=True)


def scaled(case, scale):
    counts = {name: int(getattr(case, name) * scale) for name in ("backlog", "scheduled", "paused")}
    least = max(20, case.priorities, case.producers)
    return replace(case, jobs=max(least, int(case.jobs * scale)), **counts)


class Contestant:
    """One side of a row, and its figures so far."""

    def __init__(self, side, server, scale):
        self.side, self.server = side, server
        self.case = scaled(side.case, scale)
        self.template = None
        self.values = []

    def once(self, case):
        place = servers.private_redis() if self.side.on_redis else self.database()
        with place as url:
            return in_fresh_process(case, url, "measure_prepared" if self.template else "measure")

    def database(self):
        return self.server.database(copy_of=self.template)

    def tune(self):
        if self.side.tunings:
            cases = [replace(self.case, tuning=tuning) for tuning in self.side.tunings]
            self.case = max(cases, key=self.once)

    def summary(self):
        summary = {"median": statistics.median(self.values), "runs": self.values}
        tuning = {"tuning": self.case.tuning} if self.case.tuning else {}
        return summary | {"jobs": self.case.jobs} | tuning


def load_templates(contestants, server, stack):
    """Load millions of jobs once, and give every run a copy."""
    templates = {}
    for contestant in contestants:
        data = replace(contestant.case, old_snapshot=False)
        if data not in templates:
            templates[data] = stack.enter_context(server.database())
            in_fresh_process(data, templates[data], "prepare")
        contestant.template = templates[data]


def run_row(row, server, args):
    # --ours-only leaves out the peers, but not the comparisons with ourselves.
    rivals = [side for side in row.against if not args.ours_only or side.case.system == "ours"]
    if any(side.on_redis for side in rivals):
        if not servers.has_redis():
            note(f"{row.name}: skipped, because redis-server is not on PATH")
            return None
        note(f"{row.name}: Redis persistence is {servers.REDIS_PERSISTENCE}")
    ours = [Contestant(side, server, args.scale) for side in row.ours]
    against = [Contestant(side, server, args.scale) for side in rivals]
    with contextlib.ExitStack() as stack:
        if row.group == "scale":
            load_templates(ours + against, server, stack)
        for contestant in against:
            contestant.tune()
        # Sides take turns, so that a slow spell of the machine falls on all of them.
        for _ in range(args.runs):
            for contestant in ours + against:
                value = round(contestant.once(contestant.case), 3)
                contestant.values.append(value)
                note(f"{row.name}: {contestant.side.label} {report.figure(value, row.unit)}")
    ideal = {"the ideal rate": {"median": row.ideal}} if row.ideal else {}
    return {
        "work": row.work,
        "unit": row.unit,
        "target": row.target,
        "ours": {each.side.label: each.summary() for each in ours},
        "against": {each.side.label: each.summary() for each in against} | ideal,
    }


def parse_arguments():
    names = [row.name for row in ROWS]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Rows: {', '.join(names)}.")
    parser.add_argument("--only", metavar="ROW,...", help="these rows, from any group")
    parser.add_argument(
        "--group", choices=["default", "scale", "reference", "all"], default="default"
    )
    parser.add_argument("--runs", type=int, default=3, help="runs to take the median of")
    parser.add_argument("--scale", type=float, default=1, help="multiply job counts; saves nothing")
    parser.add_argument("--ours-only", action="store_true", help="skip the peers; saves nothing")
    parser.add_argument("--database-url", help="create the databases here, not on a private server")
    args = parser.parse_args()
    if args.runs < 1 or args.scale <= 0:
        parser.error("--runs and --scale must be positive")
    if args.only:
        wanted = args.only.split(",")
        if unknown := [name for name in wanted if name not in names]:
            parser.error(f"no row named {unknown[0]!r}; choose from {', '.join(names)}")
        args.rows = [row for row in ROWS if row.name in wanted]
    else:
        args.rows = [row for row in ROWS if args.group in (row.group, "all")]
    return args


def save(results, facts):
    saved = report.merge(results, facts)
    if drawn := [saved[row.name] for row in ROWS if row.group == "default" and row.name in saved]:
        chart.draw(drawn, CHART)


def main():
    args = parse_arguments()
    results, failed = {}, []
    with servers.postgres(args.database_url) as server:
        facts = report.environment(server)
        for row in args.rows:
            try:
                if result := run_row(row, server, args):
                    results[row.name] = result
            except MeasurementError as error:
                note(f"{row.name}: {error}")
                failed.append(row.name)
    print(report.table(results))
    if results and args.scale == 1 and not args.ours_only:
        save(results, facts)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
