"""Results as a Markdown table and as `results.json`."""

import contextlib
import json
import os
import platform
from importlib import metadata
from pathlib import Path

import psutil

import servers

RESULTS = Path(__file__).resolve().with_name("results.json")
PACKAGES = ["iii-pgqueue", "psycopg", "asyncpg", "uvloop", "django"]
PEERS = ["pgqueuer", "awa-pg", "oban", "procrastinate", "celery", "bullmq"]


def processor():
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def environment(server):
    versions = {"python": platform.python_version(), "postgresql": server.show("server_version")}
    for package in PACKAGES + PEERS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    settings = ("fsync", "synchronous_commit", "shared_buffers", "max_wal_size", "max_connections")
    facts = {
        "hardware": {
            "processor": processor(),
            "cores": os.cpu_count(),
            "memory_gib": round(psutil.virtual_memory().total / 2**30),
            "system": platform.system(),
        },
        "versions": versions,
        "postgresql": {setting: server.show(setting) for setting in settings},
    }
    if servers.has_redis():
        versions["redis"] = servers.redis_version()
        facts["redis_persistence"] = servers.REDIS_PERSISTENCE
    return facts


def merge(results, facts):
    """Save rows beside the earlier ones, unless those came from another machine."""
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    kept = saved["rows"] if saved.get("hardware") == facts["hardware"] else {}
    rows = kept | results
    RESULTS.write_text(json.dumps(facts | {"rows": rows}, indent=1) + "\n")
    return rows


def best_rival(result):
    """The label and figure of the best side that ours is compared with."""
    pick = min if result["unit"] == "ms" else max
    figures = {label: side["median"] for label, side in result["against"].items()}
    return pick(figures.items(), key=lambda item: item[1])


def ratios(result):
    """How many times better each of our variants is."""
    if not result["against"]:
        return {}
    _, rival = best_rival(result)
    return {
        label: rival / side["median"] if result["unit"] == "ms" else side["median"] / rival
        for label, side in result["ours"].items()
    }


def figure(value, unit):
    return f"{value:.2f} ms" if unit == "ms" else f"{value:,.0f}/s"


def times(ratio, target):
    return f"{ratio:.0%}" if target and target < 1 else f"{ratio:.2f}x"


def markdown(header, lines):
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def table(results):
    lines = []
    for result in results.values():
        unit, target = result["unit"], result["target"]
        rivals = "; ".join(
            f"{label} {figure(side['median'], unit)}" for label, side in result["against"].items()
        )
        for label, side in result["ours"].items():
            ratio = ratios(result).get(label)
            goal = times(target, target) if target else ""
            if ratio and target:
                goal += " met" if ratio >= target else " MISSED"
            measured = [figure(side["median"], unit), rivals, times(ratio, target) if ratio else ""]
            lines.append([result["work"], label, *measured, goal])
    return markdown(["work", "variant", "ours", "against", "ratio", "target"], lines)
