"""Sets a report out for a terminal."""

from collections.abc import Iterator

from wholestep.explaining.report import Finding, Graph, Report, duration, printable

_SLOWEST_SHOWN = 5


def write_text(report: Report) -> str:
    lines = [f"wholestep: {report.name}", *_facts(report.facts)]
    for heading, findings in report.sections.items():
        lines += ["", heading, *_findings(findings, "  ")] if findings else []
    for graph in report.graphs:
        lines += ["", graph.title, *_facts(graph.facts), *_details(graph)]
    return "\n\n".join(["\n".join(map(printable, lines)), *map(write_text, report.steps)])


def _facts(facts: list[tuple[str, str]]) -> Iterator[str]:
    return (f"  {name:<13}{value}" for name, value in facts)


def _findings(findings: list[Finding], indent: str) -> Iterator[str]:
    for place, cause, source, advice in findings:
        yield f"{indent}{place}: {cause}" if place else indent + cause
        if source:
            yield f"{indent}  | {source}"
        if advice:
            yield f"{indent}  {advice}"


def _details(graph: Graph) -> Iterator[str]:
    for heading, findings in (("Library calls", graph.library_calls), ("Optimizers", graph.optimizers)):
        if findings:
            yield f"  {heading}"
            yield from _findings(findings, "    ")
    if graph.costs:
        yield "  Slowest operators"
    for cost in graph.costs[:_SLOWEST_SHOWN]:
        yield f"    {duration(cost.seconds):>8} {cost.share:4.0%}  {cost.operators}  {cost.place}".rstrip()
