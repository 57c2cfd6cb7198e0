"""Look for weak spots: time every way in under several conditions, and measure our footprint.

Each figure is one short run, good for finding a gap but not for a close comparison.
"""

import argparse
import contextlib
import sys
from dataclasses import replace

import delay
import report
import servers
from case import Case
from measure import MeasurementError, in_fresh_process

INTERFACES = ["python", "async", "cli", "sql", "django", "flask"]
USUAL = Case("interfaces", "python", 4000)
CONDITIONS = {
    "small": ("100-byte payloads", USUAL),
    "large": ("500 KB payloads", replace(USUAL, jobs=40, payload_bytes=500_000)),
    "queues": ("200 queues", replace(USUAL, queues=200)),
    "delay": ("1 ms added to each round trip", replace(USUAL, jobs=2000)),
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

    def attempt(self, name, case, url):
        print(name, file=sys.stderr, flush=True)
        try:
            return in_fresh_process(replace(case, jobs=max(1, int(case.jobs * self.scale))), url)
        except MeasurementError as error:
            print(error, file=sys.stderr)
            self.failed.append(name)
            return None

    @contextlib.contextmanager
    def database(self, template, delayed):
        with self.server.database(copy_of=template) as url:
            if not delayed:
                yield url
                return
            info = self.server.admin.info
            with delay.proxy(info.host, info.port, 0.001) as port:
                yield servers.url_with(url, host="127.0.0.1", port=port)

    def rates(self, condition, interfaces):
        label, case = CONDITIONS[condition]
        with self.server.database() as template:
            in_fresh_process(case, template, "prepare")
            for name in interfaces:
                with self.database(template, delayed=condition == "delay") as url:
                    rates = self.attempt(f"{condition} {name}", replace(case, work=name), url)
                if rates:
                    figures = [rates.get(step) for step in ("single", "bulk", "drain")]
                    yield [label, name, *(f"{rate:,.1f}/s" if rate else "" for rate in figures)]

    def footprints(self, names):
        for name in names:
            label, case = FOOTPRINTS[name]
            with self.server.database() as url:
                if finding := self.attempt(name, case, url):
                    yield [label, finding]


def main():
    names = [*INTERFACES, *CONDITIONS, *FOOTPRINTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="NAME,...", help=f"any of: {', '.join(names)}")
    parser.add_argument("--scale", type=float, default=1, help="multiply job counts")
    parser.add_argument("--database-url", help="create the databases here, not on a private server")
    args = parser.parse_args()
    wanted = args.only.split(",") if args.only else names
    if unknown := [name for name in wanted if name not in names]:
        parser.error(f"nothing named {unknown[0]!r}; choose from {', '.join(names)}")
    interfaces, conditions, footprints = (
        [name for name in kind if name in wanted] for kind in (INTERFACES, CONDITIONS, FOOTPRINTS)
    )

    with servers.postgres(args.database_url) as server:
        survey = Survey(server, args.scale)
        if interfaces or conditions:
            lines = [
                line
                for condition in conditions or CONDITIONS
                for line in survey.rates(condition, interfaces or INTERFACES)
            ]
            header = ["condition", "through", "single enqueue", "bulk enqueue", "drain"]
            print(report.markdown(header, lines), end="\n\n")
        if footprints:
            print(report.markdown(["what", "measured"], survey.footprints(footprints)))
    if survey.failed:
        sys.exit(f"Failed: {', '.join(survey.failed)}")


if __name__ == "__main__":
    main()
