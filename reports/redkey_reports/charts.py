"""Line charts as inline SVG. Titles and legends are left to the page, where they can wrap."""

import io
import re

from redkey_reports.panels import Chart

# Matplotlib draws in stand-in colours, which become the page's variables: ink, rule, series.
_INK, _RULE = "#0000f0", "#0000f1"
_COLOURS = 7
_DASHES = ((), (3, 1.5), (1, 1.2), (5, 1.2, 1, 1.2))
_STROKE = 1.6


def line_style(index: int) -> str:
    """CSS for a line's sample in the legend. Neighbours differ in dashes as well as in colour."""
    dashes = " ".join(f"{2 * length:g}" for length in _DASHES[index % len(_DASHES)])
    return f"stroke:var(--series-{index % _COLOURS});stroke-dasharray:{dashes or 'none'}"


def to_svg(chart: Chart) -> str:
    from matplotlib import style, ticker
    from matplotlib.figure import Figure

    settings = {
        **dict.fromkeys(("axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), _INK),
        **dict.fromkeys(("axes.edgecolor", "grid.color"), _RULE),
        **dict.fromkeys(("axes.spines.top", "axes.spines.right"), False),
        **dict.fromkeys(("xtick.bottom", "ytick.left", "axes.formatter.useoffset"), False),
        "axes.grid": True,
        "svg.fonttype": "none",
        "svg.hashsalt": "redkey",
    }
    with style.context(["default", settings]):
        figure = Figure(figsize=(5, 3.1))
        axes = figure.add_axes((0.15, 0.15, 0.82, 0.82))
        axes.set(xlabel=chart.x_name, ylabel=chart.y_name)
        for index, points in enumerate(chart.lines.values()):
            x, y, low, high = zip(*sorted((p.x, p.y, p.low, p.high) for p in points), strict=True)
            colour, dashes = f"#00000{index % _COLOURS + 1}", _DASHES[index % len(_DASHES)]
            marker = "o" if len(x) <= 12 else ""
            axes.plot(x, y, color=colour, dashes=dashes, lw=_STROKE, marker=marker, markersize=3.5)
            if low != high:
                axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
        if chart.log_y:
            axes.set_yscale("log")
            axes.minorticks_off()
            axes.yaxis.set_major_formatter("{x:g}")
        if chart.logarithmic:
            axes.set_xscale("log", base=2)
            axes.set_yscale("log")
            bottom, top = axes.get_ylim()
            axes.yaxis.set_major_locator(
                ticker.LogLocator(subs=(1, 2, 5) if top < 300 * bottom else (1,))
            )
            axes.minorticks_off()
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter("{x:g}")
        drawn = io.StringIO()
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(drawn, format="svg", transparent=True, metadata=unsigned)
    svg = "<svg" + drawn.getvalue().partition("<svg")[2]
    svg = re.sub(r"#00000([1-7])", lambda match: f"var(--series-{int(match[1]) - 1})", svg)
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)  # they would repeat from chart to chart
    return svg.replace(_INK, "var(--faint)").replace(_RULE, "var(--rule)")
