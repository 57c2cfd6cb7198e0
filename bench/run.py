"""Time iii-pgqueue beside other queues, and print a Markdown table.

Every measurement has a fresh process and a fresh database, on one server with fsync on.
A drain is timed from the first handler's start to the last one's end, so start-up counts for
nobody. Each row is merged into bench/results.json as it ends, and docs/performance.md follows.
"""

import argparse
import contextlib
import statistics
import sys
from dataclasses import replace

import publish
import release
import report
import servers
from measure import MeasurementError, in_fresh_process
from rows import ROWS, Side


def note(message):
    print(message, file=sys.stderr, flush=True)


def scaled(case, scale):
    counts = {name: int(getattr(case, name) * scale) for name in ("backlog", "scheduled", "paused")}
    least = max(min(20, case.jobs // 3), case.priorities, case.producers)
    return replace(case, jobs=max(least, int(case.jobs * scale)), **counts)


class Contestant:
    """One side of a row, and its figures so far."""

    def __init__(self, side, server, scale):
        self.side, self.server = side, server
        self.case = scaled(side.case, scale)
        self.template = None
        self.values = []

    def once(self, case):
        on_redis = self.side.needs == "redis-server"
        place = servers.private_redis() if on_redis else self.database()
        with place as url:
            return in_fresh_process(case, url, "measure_prepared" if self.template else "measure")

    def database(self):
        return self.server.database(copy_of=self.template)

    def tune(self, known):
        if known in self.side.tunings:
            self.case = replace(self.case, tuning=known)
        elif self.side.tunings:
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


def rivals_of(row, args):
    for side in row.against:
        # --ours-only leaves out the peers, but not the comparisons with ourselves.
        if args.ours_only and side.case.system != "ours":
            continue
        if side.needs and (reason := servers.lacking(side.needs)):
            note(f"{row.name}: {side.label} is left out, because {reason}")
        else:
            yield side


def run_row(row, server, earlier, args):
    sides = {"ours": row.ours, "against": list(rivals_of(row, args)), "release": []}
    if earlier and earlier.has(row.since):
        sides["release"] = [
            Side(side.label, replace(side.case, release=earlier.folder)) for side in row.ours
        ]
    teams = {
        name: [Contestant(side, server, args.scale) for side in members]
        for name, members in sides.items()
    }
    known = {} if args.retune else report.load()["rows"].get(row.name, {}).get("against", {})
    with contextlib.ExitStack() as stack:
        if row.group == "scale":
            load_templates([each for team in teams.values() for each in team], server, stack)
        for contestant in teams["against"]:
            contestant.tune(known.get(contestant.side.label, {}).get("tuning"))
        # Sides take turns, so that a slow spell of the machine falls on all of them.
        for _ in range(args.runs):
            for name, team in teams.items():
                for contestant in team:
                    value = round(contestant.once(contestant.case), 3)
                    contestant.values.append(value)
                    figure = report.figure(value, row.unit)
                    note(f"{row.name}: {name}, {contestant.side.label} {figure}")
    result = {"work": row.work, "unit": row.unit, "scale": args.scale} | release.current()
    for name, team in teams.items():
        result[name] = {each.side.label: each.summary() for each in team}
    if row.ideal:
        result["against"]["the ideal rate"] = {"median": row.ideal}
    if result["release"]:
        result["release_version"] = earlier.version
    return result


def parse_arguments():
    names = [row.name for row in ROWS]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Rows: {', '.join(names)}.")
    parser.add_argument("--only", metavar="ROW,...", help="these rows, from any group")
    parser.add_argument(
        "--group",
        choices=["default", "features", "scale", "reference", "all"],
        help="without it: default and features",
    )
    parser.add_argument("--runs", type=int, default=3, help="runs to take the median of")
    parser.add_argument("--scale", type=float, default=1, help="multiply job counts")
    parser.add_argument("--ours-only", action="store_true", help="skip the peers")
    parser.add_argument("--release", metavar="COMMIT", help="also run that commit's code, in turns")
    parser.add_argument("--retune", action="store_true", help="ignore the peers' saved tunings")
    parser.add_argument("--no-save", action="store_true", help="leave the results and docs alone")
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
        groups = [args.group] if args.group else ["default", "features"]
        args.rows = [row for row in ROWS if row.group in groups or args.group == "all"]
    return args


def main():
    args = parse_arguments()
    results, failed = {}, []
    with release.extracted(args.release) as earlier, servers.postgres(args.database_url) as server:
        facts = report.environment(server)
        for row in args.rows:
            try:
                results[row.name] = run_row(row, server, earlier, args)
            except MeasurementError as error:
                note(f"{row.name}: {error}")
                failed.append(row.name)
                continue
            if not args.no_save:
                report.merge_row(row.name, results[row.name], facts)
    print(report.table(results.values()))
    if earlier:
        print(f"\n{report.release_table(results.values())}")
    if results and not args.no_save:
        publish.main()
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
