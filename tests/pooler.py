"""A real PgBouncer, in transaction mode."""

import os
import shutil
from pathlib import Path

import pytest
from psycopg.conninfo import conninfo_to_dict

from support import eventually, free_port

PGBOUNCER = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
NEEDS_PGBOUNCER = pytest.mark.skipif(PGBOUNCER is None, reason="PgBouncer is not installed")


def start_pgbouncer(project, url, options=""):
    """Returns the URL that leads through it, with the same role."""
    target, port = conninfo_to_dict(url), free_port()
    database = " ".join(f"{key}={target[key]}" for key in ("host", "port", "dbname", "user"))
    settings = Path(target["host"]) / f"pgbouncer-{port}.ini"
    settings.write_text(
        f"[databases]\napp = {database} {options}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 8\n"
        "server_round_robin = 1\nlog_connections = 0\nlog_disconnections = 0\n"
    )
    # PgBouncer refuses to run as root.
    user = [f"--user={settings.parent.owner()}"] if os.geteuid() == 0 else []
    process = project.spawn([PGBOUNCER, *user, settings])
    eventually(lambda: "process up" in process.log.read_text())
    return f"postgresql://{target['user']}@127.0.0.1:{port}/app"
