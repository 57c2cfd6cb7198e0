"""Rewrite the figures in docs/performance.md, and its chart, from results.json."""

import re
import textwrap

import chart
import report
from release import ROOT
from rows import ROWS

PAGE = ROOT / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")


def machine(saved):
    hardware = saved["hardware"]
    versions = ", ".join(f"{name} {text.split()[0]}" for name, text in saved["versions"].items())
    size = f"{hardware['cores']} {hardware['processor']} cores and {hardware['memory_gib']} GiB"
    return textwrap.fill(f"Measured on {size}, with {versions}.", 100, break_on_hyphens=False)


def faster_peers(results):
    lines = []
    for result in results:
        for label, side in result["against"].items():
            ratios = report.ratios(result, side["median"])
            variant = min(ratios, key=ratios.get)
            if ratios[variant] < 1:
                times = f"{1 / ratios[variant]:.2f} times as fast as our `{variant}`"
                lines.append(f"- **{label}** is {times}: {report.title(result)}.")
    return "\n".join(lines) or "No peer is faster in the rows above."


def survey(entries):
    tables = {}
    for entry in entries.values():
        tables.setdefault(tuple(entry["header"]), []).append(entry["cells"])
    return "\n\n".join(report.markdown(header, lines) for header, lines in tables.items())


def main():
    saved = report.load()

    def results(*groups, section="rows"):
        found = saved.get(section, {})
        return [found[row.name] for row in ROWS if row.group in groups and row.name in found]

    def table(rows, render=report.table):
        return render(rows) if rows else ""

    releases = results("default", "reference", "scale", section="releases")
    parts = {
        "machine": machine(saved),
        "peers": table(results("default", "reference")),
        "faster": faster_peers(results("default")),
        "features": table(results("features")),
        "scale": table(results("scale")),
        "release": table(releases, report.release_table),
        "wide": survey(saved.get("wide", {})),
    }

    def fill(match):
        return f"{match[1]}\n\n{parts[match[2]] or 'No figures are saved.'}\n\n<!-- end -->"

    generated = re.compile(r"(<!-- generated: (\w+) -->).*?<!-- end -->", re.DOTALL)
    PAGE.write_text(generated.sub(fill, PAGE.read_text()))
    if drawn := results("default"):
        chart.draw(drawn, CHART)


if __name__ == "__main__":
    main()
