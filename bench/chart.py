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
        rival, theirs = report.best_rival(result)
        variant, ratio = min(report.ratios(result, theirs).items(), key=lambda item: item[1])
        ours = report.figure(result["ours"][variant]["median"], result["unit"])
        works.append(
            f"{report.title(result)}\n{ours}; {rival} {report.figure(theirs, result['unit'])}"
        )
        ratios.append(ratio)
        notes.append(f"{ratio:.2f}x")
    colors = ["#336791" if ratio >= 1 else "#c8553d" for ratio in ratios]
    # Bars start at the peer's speed, on a scale where half and twice are equally long.
    bars = axes.barh(works, [ratio - 1 for ratio in ratios], height=0.6, left=1, color=colors)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.bar_label(bars, notes, padding=4)
    axes.axvline(1, color="#999999", linestyle="--", linewidth=1)
    axes.invert_yaxis()
    axes.use_sticky_edges = False
    axes.margins(x=0.08, y=0.02)
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("iii-pgqueue against the best peer", loc="left", fontweight="bold")
    axes.set_xlabel("times as fast, in our slowest variant (dashed line: the peer)")
    # A fixed salt and no date, so that the same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "iii"}):
        figure.savefig(path, metadata={"Date": None})
