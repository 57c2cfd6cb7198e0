"""`iii-pg worker --health-port`."""

import socket

from operating import fetch
from prometheus_client.parser import text_string_to_metric_families

from support import Database, eventually, free_port


def start(project):
    port = free_port()
    return project.worker("--health-port", str(port), "--health-host", "127.0.0.1"), port


def metrics(port):
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(fetch(port, "/metrics")[1])
        for sample in family.samples
    }


def test_the_probes_follow_the_worker_and_its_database(project, db, cluster):
    project.write('pause_until("loaded")\niii.function("f")(lambda _: None)')
    worker, port = start(project)
    eventually(lambda: fetch(port, "/livez") == (200, "alive\n"))
    assert fetch(port, "/readyz") == (503, "the application is loading\n")
    project.mark("loaded")
    eventually(lambda: fetch(port, "/readyz") == (200, "ready\n"))
    assert fetch(port, "/other")[0] == 404

    server, name = Database(cluster.url), db.value("select current_database()")
    server.rows(f"alter database {name} allow_connections false")
    server.rows("select pg_terminate_backend(pid) from pg_stat_activity where datname = %s", name)
    eventually(lambda: fetch(port, "/readyz") == (503, "the database does not answer\n"))
    assert fetch(port, "/livez")[0] == 200
    assert metrics(port) == {("iii_database_up",): 0}
    server.rows(f"alter database {name} allow_connections true")
    eventually(lambda: fetch(port, "/readyz")[0] == 200)

    worker.terminate()
    assert worker.wait(30) == 0
    assert fetch(port, "/livez")[0] is None


def test_a_probe_under_way_as_the_application_loads_is_answered(project):
    project.write('pause_until("loaded")\niii.function("f")(lambda _: None)')
    _, port = start(project)
    eventually(lambda: fetch(port, "/livez")[0])
    with socket.create_connection(("127.0.0.1", port), timeout=30) as slow:
        slow.sendall(b"GET /livez HTTP/1.0\r\n")
        assert fetch(port, "/readyz")[0] == 503  # so the earlier connection has been accepted
        project.mark("loaded")
        eventually(lambda: fetch(port, "/readyz")[0] == 200)
        slow.sendall(b"\r\n")
        assert slow.makefile("rb").read().endswith(b"\r\n\r\nalive\n")


def test_metrics_tell_of_every_queue(project, iii, db):
    odd = 'a "quoted\\ name'
    db.declare(**{odd: {"concurrency": 3}})
    project.write('iii.function("f")(lambda _: None)')
    iii.enqueue_many("f", range(6), queue="default")
    iii.enqueue_many("missing", range(2), queue=odd)
    _, port = start(project)
    eventually(lambda: metrics(port).get(("iii_queue_finished_per_second", "default")) == 0.1)

    found = metrics(port)
    assert found["iii_database_up",] == found["iii_worker_processes",] == 1
    assert found["iii_queue_jobs", odd, "queued"] == found["iii_queue_unhandled_jobs", odd] == 2
    assert found["iii_queue_concurrency", odd] == 3
    assert found["iii_queue_oldest_queued_age_seconds", odd] > 0
    assert found["iii_queue_wait_seconds", "95", "default"] > 0


def test_a_busy_port_is_one_clear_error(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        done = project.run("worker", "jobs", "--health-port", port, "--health-host", "127.0.0.1")
    assert done.returncode == 1
    assert done.stderr == f"Error: can't listen on 127.0.0.1 port {port}: Address already in use\n"
