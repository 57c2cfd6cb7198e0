"""A Citus coordinator and two nodes, which reach each other through private Unix sockets."""

import os
from contextlib import ExitStack
from pathlib import Path

from iii_pgqueue.devdb.cluster import Cluster
from support import Database, eventually

BINDIR = os.environ.get("III_CITUS_BIN")
"""The folder with `postgres`, `initdb` and `pg_ctl` of a server that has Citus installed."""

_SETTINGS = {
    "shared_preload_libraries": "citus",
    "max_prepared_transactions": 400,
    "citus.enable_statistics_collection": "off",
    "citus.node_conninfo": "sslmode=disable",
    "citus.shard_count": 4,
    "citus.recover_2pc_interval": "500ms",
    "citus.propagate_set_commands": "local",
    # The faults that limit a role's connections or time are meant for the coordinator.
    "citus.enable_alter_role_propagation": "off",
    "citus.enable_alter_role_set_propagation": "off",
}


class Node(Cluster):
    def __init__(self, settings):
        super().__init__(_SETTINGS | settings)
        self.bindir = Path(BINDIR).absolute()

    def __enter__(self):
        super().__enter__()
        self.db = Database(self.url)
        self.db.rows("create extension citus")
        return self

    @property
    def host(self):
        return str(self.data_dir.parent)

    def start(self):
        # By default it would look for itself on localhost, where another server may be.
        self.settings["citus.local_hostname"] = self.host
        super().start()


class Coordinator(Node):
    def __enter__(self):
        with ExitStack() as stack:
            self.nodes = [stack.enter_context(Node(self.settings)) for _ in range(2)]
            super().__enter__()
            stack.callback(super().__exit__)
            self.db.rows("select citus_set_coordinator_host(%s, 5432)", self.host)
            for node in self.nodes:
                self.db.rows("select citus_add_node(%s, 5432)", node.host)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def distribute(self, table, column):
        self.db.rows("select create_distributed_table(%s, %s)", table, column)

    def rows_by_node(self, table):
        """How many of the table's rows each node holds."""
        query = """select sum(result::integer) from run_command_on_placements(%s, %s)
                   group by nodename"""
        return self.db.column(query, table, "select count(*) from %s")

    def until_recovered(self):
        """Until Citus has finished the commits that a fault cut short."""
        eventually(lambda: not any(node.db.count("pg_prepared_xacts") for node in self.nodes))
