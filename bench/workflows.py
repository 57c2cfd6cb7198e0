"""Workflows: what suspended jobs cost other work, and how a gather grows with its children.

    python bench/workflows.py [--scale 0.01] [suspended] [gather] [refusal]

Each case runs `iii-pg worker` against a private PostgreSQL with its default settings. Memory and
processor time are read from /proc, so it needs Linux.
"""

import contextlib
import os
import time
from functools import partial
from pathlib import Path

from groups import compare, parser_of, private_rig

HANDLERS = """
from itertools import count
from iii_pgqueue import current_job, register_worker

iii = register_worker()

@iii.function("nothing", queue="q")
async def nothing(payload):
    pass

@iii.function("wait", queue="q")
def wait(payload):
    current_job().wait_for("go")

@iii.function("echo", queue="q")
async def echo(n):
    return n

@iii.function("gather", queue="q")
def gather(size):
    return current_job().gather("all", map(echo.bind, range(size))) == list(range(size))

@iii.function("too many", queue="q")
def too_many(how):
    current_job().gather("all", {
        "a list of 1,000,001": lambda: [echo.bind(0)] * 1_000_001,
        "an endless generator": lambda: map(echo.bind, count()),
        "endless calls of 100 kB": lambda: (echo.bind("x" * 100_000) for _ in count()),
    }[how]())
"""
_ID = "(lpad(to_hex(n), 12, '0') || substr(replace({}::text, '-', ''), 13))::uuid"


def processes_under(root):
    """The fields of /proc/PID/stat that follow the name, for a process and all its descendants."""
    everyone = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            everyone[int(path.parent.name)] = path.read_text().rpartition(")")[2].split()
    found = [root]
    for parent in found:
        found += [pid for pid, fields in everyone.items() if int(fields[1]) == parent]
    return {pid: everyone[pid] for pid in found}


def parent_of(pid):
    return int(processes_under(pid)[pid][1])


def cpu_seconds(root):
    """With that of the children that have ended."""
    ticks = sum(int(n) for fields in processes_under(root).values() for n in fields[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def peak_megabytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def worker_pid(r):
    r.until("select exists (select from iii.workers)")
    return r.value("select pid from iii.workers order by started_at desc")


def enqueue(r, function, payload):
    query = "select iii.enqueue('q', %s, %s)"
    return r.db.execute(query, [function, payload]).fetchone()[0]


def copy_rows(r, table, id_column, copies):
    """Copies of its one row, each with an id of its own."""
    columns = r.value(f"""select array_agg(attname::text) from pg_attribute
                          where attrelid = '{table}'::regclass
                            and attnum > 0 and not attisdropped""")
    own = {id_column: _ID.format(id_column), "seq": "nextval('iii._job_seq')"}
    r.db.execute(f"""insert into {table} ({", ".join(columns)}) overriding system value
                     select {", ".join(own.get(each, each) for each in columns)}
                     from {table}, generate_series(1, {copies}) n""")


def idle_shares(r, seconds):
    """Of one core: the worker's processes, and the server's."""
    roots = parent_of(worker_pid(r)), parent_of(r.db.info.backend_pid)
    time.sleep(2)
    before = [cpu_seconds(root) for root in roots]
    time.sleep(seconds)
    return [(cpu_seconds(root) - was) / seconds for root, was in zip(roots, before, strict=True)]


def suspended(rig, options):
    many, jobs = int(1_000_000 * options.scale), int(50_000 * options.scale)
    with rig() as bare, rig() as full:
        with full.worker():
            enqueue(full, "wait", "null")
            full.until("select suspended = 1 from iii.queue_stats where queue = 'q'")
        copy_rows(full, "iii._jobs", "id", many - 1)
        copy_rows(full, "iii._steps", "job_id", many - 1)
        # Jobs that have gathered over days leave no such work to the server.
        full.db.execute("vacuum analyze iii._jobs, iii._steps")
        full.db.execute("checkpoint")
        assert full.value("select suspended from iii.queue_stats where queue = 'q'") == many

        with bare.worker(), full.worker():
            worker_pid(bare)
            worker, server = idle_shares(full, options.idle_seconds)
            print(
                f"an idle worker beside {many:,} suspended jobs: {worker + server:.2%} of a core,"
                f" of which the server {server:.2%}"
            )
            rates = [[r.drain_rate(jobs, "0") for r in (bare, full)] for _ in range(3)]
    medians = [sorted(each)[1] for each in zip(*rates, strict=True)]
    compare(f"a drain beside {many:,} suspended jobs", *medians, "none")


def gather(rig, options):
    for size in (int(n * options.scale) for n in (10_000, 100_000, 1_000_000)):
        with rig() as r, r.worker():
            pid, began = worker_pid(r), time.monotonic()
            idle = peak_megabytes(pid)
            job = f"from iii.job_status where id = '{enqueue(r, 'gather', str(size))}'"
            r.until(f"select status not in ('queued', 'running') {job}")
            started = time.monotonic() - began
            r.until(f"select finished_at is not null {job}")
            seconds = time.monotonic() - began
            assert r.value(f"select result {job}") is True, r.value(f"select last_error {job}")
            last_run = r.value(f"select extract(epoch from finished_at - started_at) {job}")
            print(
                f"a gather of {size:,}: {seconds:.1f} s ({started:.1f} to enqueue, {last_run:.1f}"
                f" to read the results), {seconds / size * 1e6:.0f} µs a child; the worker's peak"
                f" is {peak_megabytes(pid):.0f} MB, from {idle:.0f} MB"
            )


def refusal(rig, _options):
    """The limits don't scale."""
    with rig() as r, r.worker():
        pid = worker_pid(r)
        for how in ("a list of 1,000,001", "endless calls of 100 kB", "an endless generator"):
            receipt = enqueue(r, "too many", f'"{how}"')
            job = f"from iii.job_status where id = '{receipt}'"
            r.until(f"select status = 'dead' {job}")
            assert "at most" in r.value(f"select last_error {job}")
            seconds = r.value(f"select extract(epoch from finished_at - started_at) {job}")
            print(f"{how}: refused in {seconds:.2f} s; peak so far {peak_megabytes(pid):.0f} MB")


def main():
    cases = {case.__name__: case for case in (suspended, gather, refusal)}
    parser = parser_of(__doc__, cases)
    parser.add_argument("--idle-seconds", type=float, default=20)
    options = parser.parse_args()
    rig = partial(private_rig, HANDLERS, {"concurrency": 200})
    for name in options.cases or cases:
        cases[name](rig, options)


if __name__ == "__main__":
    main()
