"""A worker process among the application's own: signals, subprocesses, limits and its exit."""

import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from faults.rig import is_alive, until_logged
from support import III_PG, eventually

linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

SUBPROCESSES = """
import subprocess
from concurrent.futures import ProcessPoolExecutor

WAIT = "touch $0; while [ ! -e go ]; do sleep 0.05; done; exit 3"
pool = ProcessPoolExecutor(1)

@iii.lifespan
def start_the_pool():
    # Were it to fork while a handler starts a subprocess, it would keep that one's pipe open.
    yield pool.submit(int).result()

@iii.function("checked")
def checked(name):
    subprocess.run(["sh", "-c", WAIT, name], check=True)

@iii.function("own_error")
def own_error(name):
    if subprocess.run(["sh", "-c", WAIT, name]).returncode:
        raise RuntimeError("the conversion failed")

@iii.function("awaited")
async def awaited(name):
    process = await asyncio.create_subprocess_exec("sh", "-c", WAIT, name)
    assert await process.wait() == 0

def wait_in_pool(name):
    mark(name)
    pause_until("go")
    raise ValueError("wrong")

@iii.function("pooled")
def pooled(name):
    pool.submit(wait_in_pool, name).result()

@iii.function("unrelated")
def unrelated(name):
    mark(name)
    while not current_job().stopping:
        time.sleep(0.01)
    raise ValueError("its own fault")
"""


def start_all(rig, names):
    rig.db.declare(default={"max_retries": 1})
    rig.write(SUBPROCESSES)
    return {name: rig.enqueue(name, name) for name in names}


@pytest.mark.parametrize(
    ("how", "number"),
    [("supervised", signal.SIGTERM), ("supervised", signal.SIGINT), ("run", signal.SIGTERM)],
)
def test_a_signal_to_the_whole_group_hands_back_jobs_that_wait_for_subprocesses(rig, how, number):
    # A pool's processes ignore Ctrl-C, and so go on with their work.
    names = ["checked", "own_error", "awaited"] + ["pooled"] * (number == signal.SIGTERM)
    receipts = start_all(rig, names)
    worker = rig.worker() if how == "supervised" else rig.embedded()
    for name in names:
        rig.project.until(name)
    os.killpg(worker.pid, number)
    assert worker.wait(60) == 0
    assert {name: rig.db.outcomes(receipts[name]) for name in names} == {n: [] for n in names}
    assert rig.db.count("iii.job_status where finished_at is null") == len(names)
    assert rig.db.count("iii.reruns r where strpos(r::text, 'a subprocess') > 0") == len(names)


def test_a_group_signal_counts_whichever_thread_the_kernel_gives_it_to(rig):
    rig.db.declare(default={"max_retries": 1})
    rig.write("""
        import signal, subprocess, threading

        @iii.function("convert")
        def convert(_):
            subprocess.run(["sh", "-c", "kill $$"])
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
            raise RuntimeError("the conversion failed")
    """)
    receipt = rig.enqueue("convert")
    worker = rig.embedded()
    assert worker.wait(60) == 0
    assert rig.db.outcomes(receipt) == []
    assert rig.db.count("iii.reruns r where strpos(r::text, 'a subprocess') > 0") == 1


def test_a_jobs_own_failure_during_a_group_signal_spends_its_attempt(rig):
    (receipt,) = start_all(rig, ["unrelated"]).values()
    rig.write(SUBPROCESSES.replace("@iii.lifespan", ""))  # no subprocess at all
    worker = rig.worker()
    rig.project.until("unrelated")
    os.killpg(worker.pid, signal.SIGTERM)
    assert worker.wait(60) == 0
    assert rig.db.outcomes(receipt) == ["failed"]


def test_a_subprocess_that_fails_by_itself_during_a_shutdown_spends_the_attempt(rig):
    receipts = start_all(rig, ["checked", "own_error", "pooled", "unrelated"])
    worker = rig.worker()
    for name in receipts:
        rig.project.until(name)
    worker.terminate()
    rig.db.until(receipts["unrelated"], "dead")
    rig.project.mark("go")
    assert worker.wait(60) == 0
    assert [rig.db.outcomes(receipt) for receipt in receipts.values()] == [["failed"]] * 4


def test_a_process_exits_as_python_does_whatever_the_application_left_running(rig):
    rig.write("""
        import atexit, threading
        from concurrent.futures import ProcessPoolExecutor

        pool = ProcessPoolExecutor(2)
        report = open("report", "w")
        threading.Thread(target=threading.Event().wait).start()
        atexit.register(print, "atexit", file=report, flush=True)

        @iii.lifespan
        def resources():
            print("opened", file=report)
            yield
            print("closed", file=report)

        @iii.function("pooled")
        def pooled(_):
            return pool.submit(os.getpid).result()
    """)
    receipt = rig.enqueue("pooled")
    done = rig.project.burst()
    assert (rig.project.folder / "report").read_text().split() == ["opened", "closed", "atexit"]
    assert not is_alive(rig.db.value("select result from iii.job_status where id = %s", receipt))
    assert "Traceback" not in done.stderr and "killed" not in done.stderr


@linux
def test_a_killed_process_loses_no_output_and_leaves_no_subprocess_behind(rig):
    rig.write("""
        import subprocess
        from concurrent.futures import ProcessPoolExecutor

        pool = ProcessPoolExecutor(1)

        @iii.function("busy")
        def busy(_):
            if started("job") == 1:
                command = subprocess.Popen(["sleep", "600"])
                detached = subprocess.Popen(["sleep", "600"], start_new_session=True)
                print("PIDS", pool.submit(os.getpid).result(), command.pid, detached.pid)
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    rig.project.env.pop("PYTHONUNBUFFERED", None)
    receipt = rig.enqueue("busy")
    worker = rig.worker()
    rig.db.until(receipt, "completed")
    pooled, command, detached = map(int, worker.log.read_text().split("PIDS")[1].split()[:3])
    assert is_alive(detached)
    os.kill(detached, signal.SIGKILL)
    eventually(lambda: not is_alive(pooled) and not is_alive(command))


@linux
def test_as_a_containers_first_process_it_reaps_orphans(rig):
    container = ["unshare", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        # A subreaper adopts orphans as PID 1 does.
        adopt = "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)"
        container = [sys.executable, "-c", f"{adopt}; os.execv(sys.argv[1], sys.argv[1:])"]
    rig.write("""
        import subprocess

        @iii.function("orphan")
        def orphan(_):
            pid = subprocess.check_output("sleep 0.1 & echo $!", shell=True, text=True).strip()
            while Path("/proc", pid).exists():
                time.sleep(0.01)
    """)
    receipt = rig.enqueue("orphan")
    worker = rig.project.spawn([*container, *III_PG, "worker", "jobs", "--burst"])
    assert worker.wait(60) == 0
    assert rig.db.outcomes(receipt) == ["completed"]


def test_gevent_may_patch_everything_when_the_application_is_imported(rig):
    (rig.project.folder / "green.py").write_text("""
from gevent import monkey
monkey.patch_all()
from jobs import *
import gevent

@iii.function("green")
def green(name):
    assert [g.value for g in gevent.joinall([gevent.spawn(len, name)])] == [len(name)]
    mark(name)
    pause_until("a"), pause_until("b"), pause_until("c")
    return transactional(name)

@iii.function("awaits")
async def awaits(name):
    await iii.state.set_async("async", name, 1)
    mark(name)
    while not Path("go").exists():
        await asyncio.sleep(0.01)
""")
    receipts = [rig.enqueue("green", "a"), rig.enqueue("green", "b"), rig.enqueue("awaits", "c")]
    worker = rig.project.worker(module="green")
    rig.project.until("a-1"), rig.project.until("b-1")
    rig.project.mark("go")
    for receipt in receipts:
        rig.db.until(receipt, "completed")
        assert rig.db.outcomes(receipt) == ["completed"]
    assert rig.db.count("effects") == 2
    worker.terminate()
    assert worker.wait(60) == 0
    assert "Traceback" not in worker.log.read_text()


def test_sentry_hears_of_jobs_that_die_with_their_process(rig):
    rig.db.declare(default={"max_retries": 1})
    rig.write("""
        import sentry_sdk
        from iii_pgqueue.contrib import sentry
        from iii_pgqueue.worker import watchdog

        class Printed(sentry_sdk.Transport):
            def capture_envelope(self, envelope):
                event = envelope.get_event() or {}
                if job := event.get("contexts", {}).get("job"):
                    what = event.get("message") or event["exception"]["values"][-1]["type"]
                    print(job["id"], what)

        sentry_sdk.init(transport=Printed(), auto_enabling_integrations=False)
        sentry.instrument(iii)
        watchdog.STUCK_SECONDS = 0.1
        iii.register_function("crash", lambda _: os._exit(3))
        iii.function("stuck", timeout=0.1)(lambda _: time.sleep(600))
    """)
    for function, event in [
        ("stuck", "TimeoutError"),
        ("crash", "crash: the process died while it ran only this job: exit status 3"),
    ]:
        receipt = rig.enqueue(function)
        done = rig.project.burst()
        assert done.stdout == f"{receipt} {event}\n"
        assert done.stderr.count(f"moved to the dead letters job_id={receipt}") == 1


def test_max_jobs_is_exact_and_each_process_has_its_own_lifespan(rig):
    rig.write("""
        @iii.lifespan
        async def resources():
            started("opened")
            yield
            started("closed")
    """)
    rig.db.rows("select iii.enqueue('default', 'quick', '0') from generate_series(1, 11)")
    rig.project.burst("--max-jobs", "4")
    pids = Counter(rig.db.column("select result from iii.job_status"))
    assert sorted(pids.values()) == [3, 4, 4]
    assert rig.db.column("select outcome from iii.attempts") == ["completed"] * 11
    assert sorted(rig.runs("opened")) == sorted(rig.runs("closed")) == sorted(pids)


def test_a_long_job_outlasts_the_grace_at_a_limit_and_holds_up_no_other(rig):
    receipt = rig.enqueue("buffered")
    rig.worker("--max-jobs", "1", "--grace", "0")
    first = rig.until_run()
    rig.until_working()
    assert is_alive(first)
    rig.project.mark("go")
    assert rig.committed_once(receipt) == 1
    eventually(lambda: not is_alive(first))


def test_max_memory_replaces_a_process_before_its_next_job(rig):
    rig.write("""
        kept = []

        @iii.function("leak")
        def leak(_):
            kept.append(b"x" * 200 * 2**20)
            return os.getpid()
    """)
    for function in ("quick", "leak", "quick"):
        rig.enqueue(function)
    done = rig.project.burst("--max-memory", "200MiB", "--max-running", "1")
    first, leaky, last = rig.db.column("select result from iii.job_status order by finished_at")
    assert first == leaky != last
    assert "(--max-memory)" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--max-memory", "512"], 2, "is not a size with a unit"),
        (["--max-memory", "1m"], 1, "--max-memory is 1 MiB, but a process needs"),
        (["--reload", "--burst"], 2, "can't be used with --burst"),
    ],
)
def test_options_that_cant_work_are_refused(rig, arguments, status, message):
    done = rig.project.run("worker", "jobs", *arguments)
    assert done.returncode == status and message in done.stderr


def test_reload_follows_code_and_config_and_outlasts_a_broken_edit(rig, tmp_path_factory):
    def version():
        rig.db.until(receipt := rig.enqueue("version"), "completed")
        return rig.db.value("select result from iii.job_status where id = %s", receipt)

    def edit(text):
        # The same size and time, with which Python would trust the bytecode that it has.
        (draft := rig.project.folder / "draft").write_text(text)
        os.utime(draft, (1e9, 1e9))
        draft.replace(rig.project.folder / "version.py")

    config = Path(tmp_path_factory.mktemp("elsewhere"), "queues.yaml")
    config.write_text("queue_configs: {}")
    rig.write('import version\niii.register_function("version", lambda _: version.N)')
    rig.project.env.pop("PYTHONDONTWRITEBYTECODE", None)
    edit("N = 1")
    running = rig.enqueue("buffered")
    worker = rig.worker("--reload", "--config", str(config))
    until_logged(worker, "queues.yaml")
    old = rig.until_run()
    assert version() == 1

    edit("N = (")
    until_logged(worker, "waiting for a change")
    edit("N = 2")
    until_logged(worker, "is ready", 2)
    assert version() == 2
    rig.project.mark("go")
    assert (rig.committed_once(running), rig.runs()) == (1, [old])

    config.write_text("queue_configs: {added: {}}")
    eventually(lambda: rig.db.count("iii.queues where name = 'added'"))
    worker.terminate()
    assert worker.wait(60) == 0
