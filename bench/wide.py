"""Look for weak spots: time every way in under several conditions, and measure our footprint.

Each figure is one short run, good for finding a gap but not for a close comparison.
"""

import argparse
import contextlib
import sys
from dataclasses import replace

from psycopg.conninfo import conninfo_to_dict

import delay
import publish
import report
import servers
from case import Case
from measure import MeasurementError, in_fresh_process
from product import query

INTERFACES = ["python", "async", "cli", "sql", "django", "flask"]
USUAL = Case("interfaces", "python", 4000)
CONDITIONS = {
    "small": ("100-byte payloads", USUAL),
    "medium": ("40 KB payloads", replace(USUAL, jobs=500, payload_bytes=40_000)),
    "large": ("500 KB payloads", replace(USUAL, jobs=40, payload_bytes=500_000)),
    "queues": ("200 queues", replace(USUAL, queues=200)),
    "delay": ("1 ms added to each round trip", replace(USUAL, jobs=2000)),
    "flush": ("2 ms added to each disk flush", replace(USUAL, jobs=2000)),
}
SUITES = {"plain": "interfaces", "features": "feature_survey"}
FEATURE_SHARE = 0.15  # of a condition's jobs, for each feature
COLUMNS = {
    "plain": {"single": "single enqueue", "bulk": "bulk enqueue", "drain": "drain"},
    "calls": {
        "typed": "enqueue a task",
        "group": "enqueue in a group",
        "publish": "publish to 2",
        "signal": "signal",
        "increment": "increment",
        "schedule": "put a schedule",
    },
    "handlers": {
        "typed": "run a task",
        "group": "run one in 20 groups",
        "publish": "publish to 2",
        "increment": "increment",
        "steps": "3 steps",
        "call": "call",
        "fan_out": "gather 5",
        "signal": "resume on a signal",
    },
}
FOOTPRINTS = {
    "idle": ("an idle worker, supervisor included", Case("footprint", "idle", 1)),
    "memory": ("a busy worker", Case("footprint", "memory", 10**6, concurrency=400)),
    "startup": ("`iii-pg enqueue` of one job", Case("footprint", "startup", 1)),
    "file": ("`iii-pg enqueue --file`", Case("footprint", "file", 10**6)),
    "late": ("the latest start, after its time", Case("footprint", "late", 20)),
}


class Survey:
    def __init__(self, server, scale):
        self.server, self.scale = server, scale
        self.failed = []
        self.entries = {}

    def attempt(self, name, case, url):
        print(name, file=sys.stderr, flush=True)
        try:
            return in_fresh_process(replace(case, jobs=max(1, int(case.jobs * self.scale))), url)
        except MeasurementError as error:
            print(error, file=sys.stderr)
            self.failed.append(name)
            return None

    @contextlib.contextmanager
    def database(self, template, condition):
        with self.server.database(copy_of=template) as url:
            if condition == "flush":
                # Whoever flushes the WAL first sleeps this long, and others share that flush.
                alter = f"alter database {conninfo_to_dict(url)['dbname']} set"
                query(url, f"{alter} commit_delay = 2000; {alter} commit_siblings = 0")
            if condition != "delay":
                yield url
                return
            info = self.server.admin.info
            with delay.proxy(info.host, info.port, 0.001) as port:
                yield servers.url_with(url, host="127.0.0.1", port=port)

    def record(self, key, header, cells):
        self.entries[key] = {"header": header, "cells": cells, "scale": self.scale}

    def rates(self, suite, condition, interfaces):
        label, case = CONDITIONS[condition]
        case = replace(case, system=SUITES[suite])
        if suite == "features":
            if case.queues > 1:
                return
            case = replace(case, jobs=max(20, int(case.jobs * FEATURE_SHARE)))
        with self.server.database() as template:
            in_fresh_process(case, template, "prepare")
            for name in interfaces:
                with self.database(template, condition) as url:
                    tables = self.attempt(
                        f"{suite} {condition} {name}", replace(case, work=name), url
                    )
                for table, rates in (tables or {}).items():
                    columns = COLUMNS[table]
                    self.record(
                        f"{table} {condition} {name}",
                        ["condition", "through", *columns.values()],
                        [label, name, *(rounded(rates.get(column)) for column in columns)],
                    )

    def footprint(self, name):
        label, case = FOOTPRINTS[name]
        with self.server.database() as url:
            if finding := self.attempt(name, case, url):
                self.record(name, ["what", "measured"], [label, finding])


def rounded(rate):
    """Two digits, which is all that one short run can tell."""
    return "" if rate is None else f"{float(f'{rate:.2g}'):,g}"


def main():
    names = [*SUITES, *INTERFACES, *CONDITIONS, *FOOTPRINTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="NAME,...", help=f"any of: {', '.join(names)}")
    parser.add_argument("--scale", type=float, default=1, help="multiply job counts")
    parser.add_argument("--database-url", help="create the databases here, not on a private server")
    parser.add_argument("--no-save", action="store_true", help="leave the results and docs alone")
    args = parser.parse_args()
    wanted = args.only.split(",") if args.only else names
    if unknown := [name for name in wanted if name not in names]:
        parser.error(f"nothing named {unknown[0]!r}; choose from {', '.join(names)}")
    kinds = (SUITES, INTERFACES, CONDITIONS, FOOTPRINTS)
    suites, interfaces, conditions, footprints = (
        [name for name in kind if name in wanted] for kind in kinds
    )

    with servers.postgres(args.database_url) as server:
        facts = report.environment(server)
        survey = Survey(server, args.scale)
        if suites or interfaces or conditions:
            for suite in suites or SUITES:
                for condition in conditions or CONDITIONS:
                    survey.rates(suite, condition, interfaces or INTERFACES)
        for name in footprints:
            survey.footprint(name)
    print(publish.survey(survey.entries))
    if survey.entries and not args.no_save:
        report.merge("wide", survey.entries, facts)
        publish.main()
    if survey.failed:
        sys.exit(f"Failed: {', '.join(survey.failed)}")


if __name__ == "__main__":
    main()
