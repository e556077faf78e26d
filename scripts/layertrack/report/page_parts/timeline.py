"""One pass drawn as Perfetto would draw it: guides above lanes. Zoom is by CSS alone."""

from __future__ import annotations

from collections import defaultdict

from layertrack.kernel_names import short_name
from layertrack.report.page_parts.markup import Html, clip, duration, hint, join, kernel, percent, tag
from layertrack.report.page_parts.passes import Pass, Record
from layertrack.report.words import counted

_MAX_NAMED = 40  # kernels with a tooltip of their own
_COLOURED = 7
_WIDTH = 1_000_000  # SVG units: finer than a pixel at the deepest zoom
_ZOOMS = (1, 4, 16, 64)

Slice = tuple[float, float, int]  # start_us, dur_us, index into the names


def render_timeline(report: Record, passes: list[Pass]) -> Html | None:
    """`passes` are those of the first group, from which the sample is taken. Every release has bounded its size."""
    sample = report["sample_pass"]
    if not sample:
        return None
    span_us = sample["duration_us"]
    lanes = [(lane["name"], lane["slices"]) for lane in sample["lanes"]]
    total_us: dict[int, float] = defaultdict(float)
    for _, slices in lanes:
        for _, dur_us, name in slices:
            total_us[name] += dur_us
    ranked = sorted(total_us, key=lambda name: -total_us[name])[:_MAX_NAMED]
    names = [sample["names"][name] for name in ranked]
    ranks = {name: rank for rank, name in enumerate(ranked)}
    left_out = f"Not drawn: {counted(sample['omitted_slices'], 'GPU event')}. A gap here need not be idle time."
    shown = next((one for one in passes if one.record["pass_index"] == sample["pass_index"]), None)

    labels = [tag("span"), tag("b", "Layer guide"), (tag("span", name, title=clip(name)) for name, _ in lanes)]
    rows = [
        _ruler(span_us),
        tag("div", (_guide(*guide, span_us=span_us) for guide in sample["guides"]), class_="guides"),
        (_lane(slices, span_us, ranks, names) for _, slices in lanes),
    ]
    kernels = _kernels(names[:_COLOURED], report["kernel_names"])
    legend = (
        tag("li", tag("i", class_=f"swatch k{rank}"), tag("span", duration(total_us[name])), kernels[rank])
        for rank, name in enumerate(ranked[:_COLOURED])
    )
    return tag(
        "details",
        tag("summary", f"Pass {sample['pass_index']} as a timeline ({duration(span_us)})"),
        _zoom_buttons(),
        tag(
            "div",
            tag("div", labels, class_="names"),
            tag("div", tag("div", rows, class_="rows"), class_="scrolls"),
            class_="timeline",
        ),
        tag("p", left_out, class_="hint omitted") if sample["omitted_slices"] else None,
        tag("ul", legend, class_="legend"),
        hint("The kernels with most time in the drawing; the rest are grey.") if len(total_us) > _COLOURED else None,
        class_="sample",
        data_pass=shown.position if shown else None,
    )


def _kernels(names: list[str], whole_names: list[str]) -> list[Html]:
    """The sample's names are cut, so one may stand for several whole ones."""
    wholes = defaultdict(list)
    for whole in whole_names:
        wholes[short_name(whole)].append(whole)
    return [kernel(name, "\n\n".join(wholes[name]) or None) for name in names]


def _zoom_buttons() -> Html:
    return join(
        [
            tag("input", type="radio", name="zoom", id=f"zoom{zoom}", checked=zoom == 1),
            tag("label", "Whole pass" if zoom == 1 else f"{zoom}\N{MULTIPLICATION SIGN}", for_=f"zoom{zoom}"),
        ]
        for zoom in _ZOOMS
    )


def _ruler(span_us: float) -> Html:
    """Four marks to a screen at every zoom: the style sheet shows a mark from the zoom in its class."""
    marks = 4 * _ZOOMS[-1]
    unit, size_us = ("ms", 1000) if span_us >= 4000 else ("µs", 1)
    return tag(
        "div",
        (
            tag(
                "span",
                f"{span_us * mark / marks / size_us:.4g} {unit}",
                class_=f"z{next(zoom for zoom in _ZOOMS if mark * zoom % _ZOOMS[-1] == 0)}",
            )
            for mark in range(marks)
        ),
        class_="ruler",
    )


def _guide(start_us: float, dur_us: float, layer_id: int, *, span_us: float) -> Html:
    return tag(
        "div",
        tag("span", tag("span", "L"), layer_id),
        style=f"left:{percent(start_us, span_us)};width:{percent(dur_us, span_us)}",
        data_layer=layer_id,
        title=f"L{layer_id}: {duration(dur_us)}",
    )


def _lane(slices: list[Slice], span_us: float, ranks: dict[int, int], names: list[str]) -> Html:
    """One path a kernel name, not one element a slice, which keeps the page small."""
    scale = _WIDTH / span_us if span_us > 0 else 0
    outlines: dict[int, list[str]] = defaultdict(list)
    for start_us, dur_us, name in slices:
        width = max(1, round(dur_us * scale))
        outlines[ranks.get(name, len(names))].append(f"M{round(start_us * scale)} 0h{width}v1h-{width}z")
    paths = (
        tag(
            "path",
            tag("title", clip(names[rank]) if rank < len(names) else "other kernels"),
            d="".join(parts),
            class_=f"k{rank}" if rank < _COLOURED else None,
        )
        for rank, parts in sorted(outlines.items())
    )
    # Outlines keep a few short copies from vanishing; on a busy lane they would cover their neighbours.
    sparse = len(slices) < 200 and sum(dur_us for _, dur_us, _ in slices) < span_us / 50
    return tag("svg", paths, viewBox=f"0 0 {_WIDTH} 1", preserveAspectRatio="none", class_="sparse" if sparse else None)
