"""One chart: how we compare with the best peer on each kind of work."""

import matplotlib
from matplotlib.figure import Figure

import report


def draw(results, path):
    """Where we have several variants, the bar is the slowest."""
    figure = Figure(figsize=(10, 1.3 + 0.45 * len(results)), layout="constrained")
    axes = figure.subplots()
    works, ratios, notes = [], [], []
    for result in results:
        variant, ratio = min(report.ratios(result).items(), key=lambda item: item[1])
        rival, theirs = report.best_rival(result)
        ours = report.figure(result["ours"][variant]["median"], result["unit"])
        works.append(f"{result['work']}\n{ours}; {rival} {report.figure(theirs, result['unit'])}")
        ratios.append(ratio)
        notes.append(f"{ratio:.1f}x")
    axes.bar_label(axes.barh(works, ratios, height=0.6, color="#336791"), notes, padding=4)
    axes.axvline(1, color="#999999", linestyle="--", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("iii-pgqueue against the best peer", loc="left", fontweight="bold")
    axes.set_xlabel("times as fast, in our slowest variant (dashed line: the peer)")
    # A fixed salt and no date, so that the same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "iii"}):
        figure.savefig(path, metadata={"Date": None})
