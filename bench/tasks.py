"""What types cost: tasks against a plain function, in bulk enqueue and in draining.

Each figure is the best of the rounds, which take the handlers in turn.
"""

import argparse
import time
from dataclasses import dataclass
from decimal import Decimal

from iii_pgqueue import register_worker
from iii_pgqueue.config import load_config
from iii_pgqueue.db.migrate import migrate
from iii_pgqueue.devdb.cluster import Cluster
from product import drain_rate

EMAIL = "user@example.com"


@dataclass
class Line:
    sku: str
    price: Decimal


def producers(iii):
    @iii.function("function")
    def function(payload):
        pass

    @iii.task
    def scalars(n: int, to: str) -> None:
        pass

    @iii.task
    def typed(n: int, line: Line) -> None:
        pass

    line = Line("mug", Decimal("19.99"))
    return {
        "function, enqueue_many": lambda ns: function.enqueue_many(
            {"n": n, "to": EMAIL} for n in ns
        ),
        "task of int and str": lambda ns: iii.enqueue_all(scalars.bind(n, EMAIL) for n in ns),
        "task of a dataclass": lambda ns: iii.enqueue_all(typed.bind(n, line) for n in ns),
    }


def measure(cluster, name, jobs):
    url = cluster.create_database("measured", "migrated")
    iii = register_worker(url)
    produce = producers(iii)[name]
    began = time.perf_counter()
    produce(range(jobs))
    enqueued = jobs / (time.perf_counter() - began)
    iii.run(burst=True)
    iii.shutdown()
    drained = drain_rate(url, jobs)
    cluster.drop_database("measured")
    return enqueued, drained


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=50_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rates = {name: [] for name in producers(register_worker())}
    with Cluster({"fsync": "on"}) as cluster:
        config = load_config({"queue_configs": {"default": {"concurrency": 400}}})
        migrate(cluster.create_database("migrated"), config)
        for _ in range(options.rounds):
            for name, found in rates.items():
                found.append(measure(cluster, name, options.jobs))
    best = {name: tuple(map(max, zip(*found, strict=True))) for name, found in rates.items()}
    plain = next(iter(best.values()))
    for name, (enqueued, drained) in best.items():
        print(
            f"{name:24} enqueues {enqueued:9,.0f}/s ({enqueued / plain[0]:4.0%}), "
            f"drains {drained:8,.0f}/s ({drained / plain[1]:4.0%})"
        )


if __name__ == "__main__":
    main()
