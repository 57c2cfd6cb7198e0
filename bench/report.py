"""Results as a Markdown table and as `results.json`."""

import contextlib
import json
import os
import platform
from importlib import metadata
from pathlib import Path

import psutil

import release
import servers

RESULTS = Path(__file__).resolve().with_name("results.json")
PACKAGES = ["psycopg", "asyncpg", "uvloop", "django", "flask"]
PEERS = ["pgqueuer", "awa-pg", "oban", "procrastinate", "celery", "bullmq", "dbos", "absurd-sdk"]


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
    if not servers.lacking("node"):
        package = json.loads((servers.GRAPHILE / "package.json").read_text())
        versions["graphile-worker"] = package["version"]
    return facts


def load():
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {"rows": {}}


def merge(section, entries, facts):
    """Save entries beside the earlier ones, unless those came from another machine."""
    saved = load()
    if saved.get("hardware") != facts["hardware"]:
        saved = {"rows": {}}
    saved |= facts | {"versions": saved.get("versions", {}) | facts["versions"]}
    saved[section] = saved.get(section, {}) | entries
    RESULTS.write_text(json.dumps(saved, indent=1) + "\n")


def merge_row(name, result, facts):
    """A ratio's two sides must come from one run, so each comparison keeps its own copy of ours."""
    for section, own, other in (("rows", "against", "release"), ("releases", "release", "against")):
        if result[own]:
            entry = {key: value for key, value in result.items() if not key.startswith(other)}
            merge(section, {name: entry}, facts)


def ratio(ours, theirs, unit):
    """How many times as fast we are."""
    return theirs / ours if unit == "ms" else ours / theirs


def best_rival(result):
    """The label and figure of the best side that ours is compared with."""
    pick = min if result["unit"] == "ms" else max
    figures = {label: side["median"] for label, side in result["against"].items()}
    return pick(figures.items(), key=lambda item: item[1])


def ratios(result, theirs):
    """Each of our variants against that figure."""
    sides = result["ours"].items()
    return {label: ratio(side["median"], theirs, result["unit"]) for label, side in sides}


def figure(value, unit):
    return f"{value:.2f} ms" if unit == "ms" else f"{value:,.0f}/s"


def markdown(header, lines):
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def title(result):
    notes = []
    if result["scale"] != 1:
        notes.append(f"at {result['scale']:g} of the usual size")
    if result["version"] != release.current()["version"]:
        notes.append(f"measured on {result['version']}")
    return f"{result['work']} ({'; '.join(notes)})" if notes else result["work"]


def comparison(ours, theirs, unit):
    """The cells for our variants against one side: the ratios, their range, and the sizes."""
    medians = "; ".join(f"{ratio(side['median'], theirs['median'], unit):.2f}x" for side in ours)
    runs = len(ours[0]["runs"])
    their_runs = theirs.get("runs", [theirs["median"]] * runs)
    each = [
        ratio(a, b, unit) for side in ours for a, b in zip(side["runs"], their_runs, strict=True)
    ]
    spread = f"{runs}: {min(each):.2f}x to {max(each):.2f}x" if runs > 1 else "1"
    sizes = dict.fromkeys(f"{side['jobs']:,}" for side in (ours[0], theirs) if "jobs" in side)
    return [medians, spread, " / ".join(sizes)]


def table(results):
    lines = []
    for result in results:
        unit, ours = result["unit"], list(result["ours"].values())
        first = [title(result), "; ".join(figure(side["median"], unit) for side in ours)]
        if not result["against"]:
            lines.append([*first, "", "", "", ""])
        for label, side in result["against"].items():
            rival = f"{label} {figure(side['median'], unit)}"
            lines.append([*first, rival, *comparison(ours, side, unit)])
            first = ["", ""]
    return markdown(["work", "ours", "against", "ratio", "runs", "jobs"], lines)


def release_table(results):
    lines = []
    for result in results:
        unit = result["unit"]
        for label, theirs in result["release"].items():
            ours = result["ours"][label]
            before = f"{result['release_version']}: {figure(theirs['median'], unit)}"
            cells = [title(result), label, figure(ours["median"], unit), before]
            lines.append(cells + comparison([ours], theirs, unit))
    return markdown(["work", "variant", "now", "before", "ratio", "runs", "jobs"], lines)
