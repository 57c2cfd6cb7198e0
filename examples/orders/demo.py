"""Runs the order pipeline on a private PostgreSQL, which is deleted at the end."""

import os
import subprocess
import sys
from pathlib import Path

import psycopg
from orders import iii, process
from rich.console import Console
from rich.table import Table

from iii_pgqueue.devdb.cluster import Cluster

ORDERS = [
    {"id": "o-1", "account_id": 7, "cents": 1200, "flaky": True},
    {"id": "o-2", "account_id": 7, "cents": 800},
    {"id": "o-3", "account_id": 9, "cents": 500},
    {"id": "o-4", "account_id": 9, "cents": 250},
]
AUDIT = """
    select coalesce(payload ->> 'id', payload ->> 'order') as order, function_id as function,
           a.attempt, outcome, case when outcome <> 'completed' then last_error end as error
    from iii.attempts a join iii.job_status j on j.id = a.job_id
    order by 1, a.started_at"""

console = Console(markup=False, highlight=False)


def step(title):
    console.print(f"\n{title}", style="bold")


def iii_pg(*arguments):
    console.print(f"$ iii-pg {' '.join(arguments)}", style="cyan")
    command = [sys.executable, "-m", "iii_pgqueue", *arguments]
    subprocess.run(command, cwd=Path(__file__).parent, check=True)


def show(cursor):
    table = Table(*(column.name for column in cursor.description))
    for row in cursor:
        table.add_row(*("" if value is None else str(value) for value in row))
    console.print(table)


def main():
    step("1. Start a private PostgreSQL, and install the schema and the queues.")
    with Cluster() as cluster:
        os.environ["III_DATABASE_URL"] = url = cluster.create_database("shop")
        iii_pg("migrate")

        step("2. Enqueue four orders in one transaction. Account 9's card has expired.")
        with psycopg.connect(url) as connection:
            iii.state.set("expired_cards", 9, True, connection=connection)
            process.enqueue_many(ORDERS, connection=connection)

        step("3. Work. o-1 is retried, and o-2 waits for it. o-3 dies, and holds back o-4.")
        iii_pg("worker", "orders", "--burst")
        iii_pg("dlq", "list")

        step("4. The card is renewed. Redrive o-3, which goes before o-4.")
        iii.state.delete("expired_cards", 9)
        iii_pg("dlq", "redrive", "--queue", "payment")
        iii_pg("worker", "orders", "--burst")

        step("5. Audit with SQL. Each order counts once in its account's total.")
        with psycopg.connect(url) as connection:
            show(connection.execute(AUDIT))
            totals = "select key as account, value as cents from iii.state order by key"
            show(connection.execute(totals))
        assert iii.state.list("totals") == [2000, 750]


if __name__ == "__main__":
    main()
