"""A benchmark's plots, as SVG."""

import io
import itertools
import warnings
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from quiree.cli.bench_tables import duration, ranked_peers, rate_of
from quiree.runtime.bench_results import Case, Limits, Rate

_SVG = "http://www.w3.org/2000/svg"
# Text stays text, and is never read as a formula. With a fixed salt, the same figures give the same bytes.
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "quiree",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
}
_COLORS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a7a7a", "#8c6d31", "#5e3c99"
_MARKERS = "osD^vP"
_LONGEST_LABEL = 48
_PLAIN = FuncFormatter(lambda value, _: f"{value:g}")


def _label(name: str) -> str:
    """XML can't hold control characters."""
    plain = "".join(character if character.isprintable() else "?" for character in name)
    return plain if len(plain) <= _LONGEST_LABEL else f"{plain[: _LONGEST_LABEL - 1]}…"


def _library(peer: str) -> str:
    return peer.replace(",", " ").split(" ")[0]


def _svg(figure: Figure, tips: dict[str, str]) -> str:
    """`tips` holds what hovering shows, by the id of what is drawn."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The browser has the glyphs.
        figure.savefig(text := io.StringIO(), format="svg", bbox_inches="tight", metadata={"Date": None})
    root = ElementTree.fromstring(text.getvalue())
    root.remove(next(root.iter(f"{{{_SVG}}}metadata")))
    for group in [group for group in root.iter(f"{{{_SVG}}}g") if group.get("id") in tips]:
        ElementTree.SubElement(group, f"{{{_SVG}}}title").text = tips[group.attrib["id"]]
    ElementTree.register_namespace("", _SVG)
    ElementTree.register_namespace("xlink", "http://www.w3.org/1999/xlink")
    return ElementTree.tostring(root, encoding="unicode")


@matplotlib.rc_context(_STYLE)
def roofline(cases: Sequence[Case], limits: Limits) -> str | None:
    """Each arithmetic has its colour, for its roof and its cases. Each op has its shape."""
    points = [(case, case.seconds) for case in cases if case.flops and case.bytes and case.seconds]
    if not points:
        return None
    figure, tips = Figure((8, 4.5)), dict[str, str]()
    axes = figure.subplots()
    colors = dict(zip(dict.fromkeys(case.arithmetic for case, _ in points), itertools.cycle(_COLORS)))
    markers = dict(zip(dict.fromkeys(case.op for case, _ in points), itertools.cycle(_MARKERS + "X<>*h")))
    intensities = [case.flops / case.bytes for case, _ in points]
    span = np.geomspace(min(*intensities, 1) / 2, max(*intensities, 50) * 2, 200)
    slope = span * (limits.bandwidth or np.inf)
    for arithmetic, color in colors.items():
        peak = limits.peaks.get(arithmetic or "")
        label = f"{_label(arithmetic or '')}: {rate_of(peak, 'FLOP') if peak else 'peak not measured'}"
        axes.plot(span, np.minimum(slope, peak or np.nan) / 1e9, color=color, lw=1.2, label=label)
    if limits.bandwidth:
        top = max(*limits.peaks.values(), *(case.flops / seconds for case, seconds in points), 0)
        label = f"bandwidth: {rate_of(limits.bandwidth, 'B')}"
        axes.plot(span[slope <= top], slope[slope <= top] / 1e9, color="#222222", lw=1.2, label=label)
    for op, marker in markers.items():
        axes.plot([], [], marker, color="#555555", ms=5, label=_label(op or ""))
    for (case, seconds), intensity in zip(points, intensities, strict=True):
        gid, achieved = f"point-{len(tips)}", case.flops / seconds
        axes.plot(
            intensity,
            achieved / 1e9,
            markers[case.op],
            color=colors[case.arithmetic],
            mec="white",
            ms=7,
            gid=gid,
        )
        tips[gid] = f"{_label(case.name)}: {duration(seconds)}, {rate_of(achieved, 'FLOP')}"
    axes.set(xscale="log", yscale="log", xlabel="FLOPs for each byte moved", ylabel="GFLOP/s")
    for axis in axes.xaxis, axes.yaxis:
        axis.set(major_formatter=_PLAIN, minor_formatter=NullFormatter())
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.grid()
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return _svg(figure, tips)


@matplotlib.rc_context(_STYLE)
def against_peers(rows: Sequence[Case | Rate]) -> str | None:
    """For each row, a bar for each peer: its time over ours."""
    bars = [(row.name, ranked) for row in rows if (ranked := ranked_peers(row))]
    if not bars:
        return None
    libraries = {_library(peer.name) for _, ratios in bars for peer in ratios}
    colors, height = dict(zip(sorted(libraries), itertools.cycle(_COLORS))), 0.0
    figure, middles = Figure((7, 0.6 + 0.17 * sum(len(ratios) + 0.7 for _, ratios in bars))), []
    axes = figure.subplots()
    for _, ratios in bars:
        middles.append(height + (len(ratios) - 1) / 2)
        for ratio, name, _ in ratios:
            axes.barh(height, ratio - 1, 0.85, 1, color=colors[_library(name)])
            text = f"{ratio:.2f}x {_label(name)}"
            axes.annotate(
                text, (max(ratio, 1), height), (3, 0), textcoords="offset points", va="center", size=8
            )
            height += 1
        height += 0.7
    every = [peer.ratio for _, ratios in bars for peer in ratios]
    axes.set_xscale("log", base=2)
    axes.set(xlim=(min(*every, 1) / 1.3, max(*every, 2) * 1.3), ylim=(height - 0.7, -1))
    axes.set_xlabel("the peer's time over quiree's: left of the line, the peer wins")
    axes.set_yticks(middles, [_label(name) for name, _ in bars])
    axes.xaxis.set(major_formatter=_PLAIN, minor_formatter=NullFormatter())
    axes.axvline(1, color="#222222", lw=1)
    axes.grid(axis="x")
    return _svg(figure, {})
