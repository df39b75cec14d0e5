"""Sets a report out as one HTML page, with no script and nothing to fetch.

The page is built as a tree of elements, so a user's names and lines can only ever be text.
"""

from __future__ import annotations

import collections
import importlib.resources
import os
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, SubElement, tostring

from wholestep.explaining.report import Cost, Finding, Graph, Report, counted, duration, printable

if TYPE_CHECKING:
    from wholestep.explaining.kernels import Kernel, Loop, Schedule

_LANES = "forward", "backward", "update"
_MOST_KERNELS_DRAWN = 1000
_SLOWEST_SHOWN = 8
_MOST_BOXES = 24  # in one lane of one kernel
_MOST_LINES_IN_A_TIP = 12
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def _add(parent: Element, tag: str, text: str = "", kind: str = "", **attributes: str) -> Element:
    element = SubElement(parent, tag, {"class": kind} if kind else {}, **attributes)
    element.text = printable(text)
    return element


def write_page(report: Report) -> str:
    page = Element("html", lang="en")
    head, body = SubElement(page, "head"), SubElement(page, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY})
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "title", f"wholestep: {report.name}")
    SubElement(head, "style").text = (
        importlib.resources.files(__package__).joinpath("page.css").read_text("utf-8")
    )
    for number, part in enumerate((report, *report.steps)):
        _add_report(body, part, f"step{number}-" * bool(number))
    return f"<!doctype html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _add_report(body: Element, report: Report, prefix: str) -> None:
    _add(body, "h1", report.name)
    _add_facts(body, report.facts)
    for heading, findings in report.sections.items():
        _add_findings(body, "h2", heading, findings)
    for number, graph in enumerate(report.graphs):
        _add_graph(SubElement(body, "section"), graph, f"{prefix}graph{number}")


def _add_facts(parent: Element, facts: list[tuple[str, str]]) -> None:
    listing = SubElement(parent, "dl")
    for name, value in facts:
        _add(listing, "dt", name)
        _add(listing, "dd", value)


def _add_findings(parent: Element, level: str, heading: str, findings: list[Finding]) -> None:
    if findings:
        _add(parent, level, heading)
    for finding in findings:
        card = _add(parent, "div", kind="finding")
        for kind in ("cause", "place", "source", "advice"):
            if text := getattr(finding, kind):
                _add(card, "p", text, kind)


def _add_graph(section: Element, graph: Graph, name: str) -> None:
    _add(section, "h2", graph.title)
    _add_facts(section, graph.facts)
    _add_findings(section, "h3", "Library calls", graph.library_calls)
    _add_findings(section, "h3", "Optimizers", graph.optimizers)
    if not (schedule := graph.schedule):
        return
    drawn = schedule.kernels[:_MOST_KERNELS_DRAWN]
    if schedule.seconds:
        _add(section, "h3", "Time, kernel by kernel")
        _add_timeline(section, drawn, name)
        _add(section, "h3", "Slowest operators")
        _add_costs(section, graph.costs[:_SLOWEST_SHOWN])
    _add(section, "h3", "Kernels, in the order that they run")
    _add(
        section,
        "p",
        "Each box is a loop; a solid one multiplies matrices. Point at one for its lines.",
        "advice",
    )
    _add_kernels(section, drawn, name)
    if rest := len(schedule.kernels) - len(drawn):
        _add(section, "p", f"{counted(rest, 'more kernel')} not drawn.", "advice")
    _add_source(section, schedule)


def _add_timeline(section: Element, kernels: list[Kernel], name: str) -> None:
    timeline = _add(section, "div", kind="timeline")
    for number, kernel in enumerate(kernels, 1):
        tip = printable(f"Kernel {number}, {duration(kernel.seconds)}: {kernel.name}")
        link = _add(
            timeline, "a", href=f"#{name}-{number}", title=tip, style=f"flex:{kernel.seconds * 1e9:.0f}"
        )
        _add_shares(link, kernel)
    legend = _add(section, "p", kind="legend")
    for lane in _LANES:
        _add(legend, "span", lane, f"box solid {lane}")


def _add_shares(bar: Element, kernel: Kernel) -> None:
    for lane in _LANES:
        if seconds := kernel.seconds_in(lane):
            _add(bar, "i", kind=lane, style=f"flex:{seconds * 1e9:.0f}")


def _add_costs(section: Element, costs: list[Cost]) -> None:
    table = _add(section, "table", kind="costs")
    for cost in costs:
        row = SubElement(table, "tr")
        _add(row, "td", f"{duration(cost.seconds)}, {cost.share:.0%}")
        bar = _add(SubElement(row, "td"), "div", kind="bar", style=f"width:{cost.share / costs[0].share:.1%}")
        _add(bar, "i", kind=cost.phase, style="flex:1")
        _add(row, "td", cost.operators)
        _add(row, "td", cost.place, "place")


def _add_kernels(section: Element, kernels: list[Kernel], name: str) -> None:
    table = SubElement(section, "table")
    header = SubElement(SubElement(table, "thead"), "tr")
    for title in ("Kernel", *_LANES, "Time"):
        _add(header, "th", title.capitalize(), title.lower())
    rows, longest = SubElement(table, "tbody"), max((kernel.seconds for kernel in kernels), default=0)
    for number, kernel in enumerate(kernels, 1):
        row = _add(rows, "tr", id=f"{name}-{number}")
        _add(
            _add(row, "th", str(number)),
            "small",
            counted(kernel.tiles, "tile") + ", parallel" * kernel.is_parallel,
        )
        for lane in _LANES:
            _add_loops(SubElement(row, "td"), [loop for loop in kernel.loops if loop.phase == lane])
        cell = _add(row, "td", duration(kernel.seconds) if longest else "")
        if longest:
            _add_shares(_add(cell, "div", kind="bar", style=f"width:{kernel.seconds / longest:.1%}"), kernel)


def _add_loops(cell: Element, loops: list[Loop]) -> None:
    alike = collections.defaultdict(list)
    for loop in loops:
        alike[loop.name, loop.kind].append(loop)
    for (name, _), group in list(alike.items())[:_MOST_BOXES]:
        style = f"box {group[0].phase}" + " solid" * group[0].multiplies
        _add(
            cell,
            "span",
            name + f" \N{MULTIPLICATION SIGN}{len(group)}" * (len(group) > 1),
            style,
            title=_tip(group),
        )
    if len(alike) > _MOST_BOXES:
        _add(cell, "small", f"and {len(alike) - _MOST_BOXES:,} more")


def _tip(loops: list[Loop]) -> str:
    lines = [
        f"{loop.kind} {list(loop.sizes)}, {loop.engine}, {duration(loop.seconds)}"
        + "".join(f", {x}" for x in loop.fusions)
        for loop in loops[:_MOST_LINES_IN_A_TIP]
    ]
    places = dict.fromkeys(
        f"{os.path.basename(x.filename)}:{x.lineno}: {x.what}" for loop in loops for x in loop.origins
    )
    return "\n".join(map(printable, [*lines, *list(places)[:_MOST_LINES_IN_A_TIP]]))


def _add_source(section: Element, schedule: Schedule) -> None:
    details, lines = SubElement(section, "details"), schedule.source.count("\n")
    _add(details, "summary", f"Generated code: {counted(lines, 'line')}")
    SubElement(details, "pre").text = schedule.source
