"""Makes a report from what a step's observer and programs have kept."""

from __future__ import annotations

import collections
import functools
import linecache
import math
import re
from collections.abc import Callable, Iterable, Iterator

from wholestep import _core, compiled, ir
from wholestep.api_types import Break, Stats
from wholestep.explaining import advice, changes, kernels, progress
from wholestep.explaining.observing import FORWARD, PHASES, Origin, Origins
from wholestep.explaining.report import Cost, Finding, Graph, Report, counted, duration, size
from wholestep.finding.block import Steps

_WORTH_NOT_STORING = 1 << 20
_LONGEST_SOURCE = 160
_MOST_VARYING_SHOWN = 8
_UPDATE_FUSIONS = {
    "accumulate": "accumulate inside {}'s product of their gradient",
    "panel_update": "follow the product that gives their gradient, panel by panel, which is in {}",
    "shared_sweep": "share one sweep of the weight with the input's gradient",
    "embedding_rows": "take an embedding's gradient row by row, without making it dense",
}


def gather(target: object) -> Report:
    return _gather_block(target) if isinstance(target, Steps) else _gather_step(target)


def _gather_block(block: Steps) -> Report:
    steps, findings = block._steps(), []
    for step in steps:
        found, (eager, warm) = step.summary(), step.seconds()
        times = f" ({duration(eager)} to {duration(warm)})" if found.gain else ""
        cause = f"{found.kind}, {counted(found.stats.calls, 'call')}, {found.verdict}{times}"
        findings.append(_finding(Break("", found.filename, found.lineno), cause))
    facts = [
        ("Steps", f"{len(steps):,}" if steps else "none: no backward pass or model has repeated often enough")
    ]
    if seconds := sum(step.compiled._compile_seconds for step in steps):
        facts.append(("Compiling", duration(seconds)))
    reports = tuple(_gather_step(step.compiled) for step in steps)
    return Report("the steps that were found", facts, {"Steps": findings}, [], reports)


def _gather_step(target: object) -> Report:
    step, stats = compiled.find_step(target), compiled.stats(target)
    versions = changes.versions_of(step)
    sections = {
        "Failed builds": _tally([step._observer.failed_build], lambda *_: advice.FAILED_BUILD),
        "Breaks": _tally(stats.breaks, advice.for_break),
        "Delegated to PyTorch": _tally(step._delegated or (), lambda *_: advice.DELEGATED),
        "Sizes that vary": [finding for version in versions for finding in _varying(version)],
        "Recompiles": _recompiles(versions),
        "Calls whose Python is skipped": _tally(stats.regions, lambda *_: ""),
        "Why Python is not skipped": _tally(stats.refusals, advice.for_refusal),
    }
    graphs = [
        _graph(version) for version in versions if version.program or not _is_superseded(version, versions)
    ]
    return Report(progress.name_of_step(step), _verdict(step) + _totals(stats), sections, graphs)


def _verdict(step: compiled.CompiledFunction) -> list[tuple[str, str]]:
    if not step._call_seconds:
        return []
    call, programs = step._call_seconds, min(step._program_seconds, step._call_seconds)
    eager, recorded = (0, 0) if step._is_nominal else (step._eager_seconds, step._recorded_seconds)
    if step._graphs:
        parts = f"{duration(call - programs)} in Python, {duration(programs)} in programs"
        comparison = f"{duration(eager)} a call, {eager / call:.2g} times as long" if eager else "not timed"
        rows = [("Verdict", f"{duration(call)} a call: {parts}"), ("Eager", comparison)]
    else:
        comparison = f"; recorded, it took {duration(recorded)}" if recorded else ""
        rows = [("Verdict", f"{duration(call)} a call, run eagerly{comparison}")]
    return [*rows, ("Compiling", duration(step._compile_seconds) if step._compile_seconds else "none yet")]


def _totals(stats: Stats) -> list[tuple[str, str]]:
    if not stats.calls:
        return [("Calls", "none yet: call the step a few times, then explain it")]
    latest = [counted(stats.graphs, "graph"), counted(len(stats.breaks), "break")]
    latest.append(counted(len(stats.delegated), "delegated operator"))
    return [
        ("Calls", f"{stats.calls:,}, of which {stats.replays:,} skipped the step's Python"),
        ("Compiled", counted(stats.compiles, "graph")),
        ("Latest call", ", ".join(latest)),
    ]


def _finding(place: Break | Origin | None, cause: str, remedy: str = "") -> Finding:
    if not place:
        return Finding("", cause, "", remedy)
    source = linecache.getline(place.filename, place.lineno or 0).strip()
    return Finding(f"{place.filename}:{place.lineno}", cause, source[:_LONGEST_SOURCE], remedy)


def _tally(found: Iterable[Break | None], advise: Callable[[Break, str], str]) -> list[Finding]:
    findings = []
    for place, times in collections.Counter(filter(None, found)).items():
        finding = _finding(place, place.reason + f" ({times:,} times)" * (times > 1))
        findings.append(finding._replace(advice=advise(place, finding.source)))
    return findings


def _is_superseded(version: changes.Version, versions: list[changes.Version]) -> bool:
    own = version.notes
    return any(
        not x.program and x.notes.position == own.position and x.notes.call > own.call for x in versions
    )


def _recompiles(versions: list[changes.Version]) -> list[Finding]:
    """One for each operator and kind of change, which its advice tells."""
    causes: dict[object, list[Finding]] = collections.defaultdict(list)
    for version in versions:
        is_sized = version.program and _core.describe_sizes(version.program)
        if not is_sized and (change := changes.change_in(version, versions)):
            fate = f"{'compiled' if version.program else 'interpreted'} at call {version.notes.call:,}"
            finding = _finding(change.origin, f"{change.cause} ({fate})", change.advice)
            causes[change.origin, change.advice].append(finding)
    return [
        first._replace(cause=first.cause + f", and {len(rest):,} more like it" * bool(rest))
        for first, *rest in causes.values()
    ]


def _varying(version: changes.Version) -> list[Finding]:
    """The inputs that have such a size, or else the first node whose index or constant varies."""
    notes, nodes, program = version
    if not (nodes and program and (sizes := _core.describe_sizes(program))):
        return []
    shapes, least, greatest = sizes
    varying = [id for id, shape in enumerate(shapes) if shape is not None]
    findings = []
    for id in [id for id in varying if nodes[id][0] == "input"] or varying[:1]:
        origin, symbols = notes.origins.of(id), sorted(set(map(int, re.findall(r"n(\d+)", shapes[id] or ""))))
        user = origin.what if origin else "an operator"
        spans = ", ".join(f"n{number} from {least[number]:,} to {greatest[number]:,}" for number in symbols)
        form = f"{str(ir.TORCH_DTYPES[nodes[id][1]]).removeprefix('torch.')}[{shapes[id]}]"
        cause = f"{user} {'is given' if nodes[id][0] == 'input' else 'makes'} {form}, with {spans}"
        findings.append(_finding(origin, cause if symbols else f"an index, stride or constant of {user}"))
    return list(dict.fromkeys(findings))[:_MOST_VARYING_SHOWN]


def _graph(version: changes.Version) -> Graph:
    notes, nodes, program = version
    schedule = kernels.schedule_of(program) if program else None
    title = f"Graph {notes.position + 1} of call {notes.call:,}"
    if program and schedule:
        title += f": compiled, and run {counted(program.runs, 'time')}"
    else:
        title += ": interpreted. A graph is compiled when it is seen again"
    facts = [("Operators", _operators(notes.origins, nodes))]
    if schedule:
        facts.append(("Kernels", f"{len(schedule.kernels):,}, of {counted(len(schedule.loops), 'loop')}"))
        if engines := collections.Counter(loop.engine for loop in schedule.loops if loop.multiplies):
            facts.append(("Products", ", ".join(f"{count:,} in {name}" for name, count in engines.items())))
        if schedule.seconds:
            shares = (f"{phase} {schedule.seconds_in(phase) / schedule.seconds:.0%}" for phase in PHASES)
            facts.append(("Time", f"{duration(schedule.seconds)} at best: {', '.join(shares)}"))
    if nodes:
        facts.append(("Memory", _memory(nodes, schedule)))
    optimizers = _optimizers(notes.origins, nodes or [], schedule)
    return Graph(title, facts, _library_calls(schedule), optimizers, _costs(schedule), schedule)


def _library_calls(schedule: kernels.Schedule | None) -> list[Finding]:
    calls = [loop for loop in schedule.loops if loop.kind == "library"] if schedule else []
    alike = collections.Counter((next(iter(loop.origins), None), loop.name, loop.engine) for loop in calls)
    return [
        _finding(origin, f"{name}: {counted(count, 'product')} in {engine}")._replace(source="")
        for (origin, name, engine), count in alike.items()
    ]


def _update_fusions(schedule: kernels.Schedule, is_update: Callable[[kernels.Loop], bool]) -> Iterator[str]:
    """A loop that follows a product is said with that product's engine."""
    uses: collections.Counter[str] = collections.Counter()
    for kernel in schedule.kernels:
        engine, has_accumulated = "", False
        for loop in kernel.loops:
            if loop.multiplies:
                engine, has_accumulated = loop.engine, "accumulate" in loop.fusions
            if is_update(loop) and (loop.multiplies or not has_accumulated):
                uses.update(
                    text.format(engine) for name, text in _UPDATE_FUSIONS.items() if name in loop.fusions
                )
    return (f"{count:,} {effect}" for effect, count in uses.items())


def _operators(origins: Origins, nodes: list[ir.Node] | None) -> str:
    calls = collections.Counter(call.phase for call in origins.calls if call.operator)
    parts = [f"{calls[phase]:,} {phase}" for phase in PHASES if calls[phase]]
    primitives = counted(len(nodes), "primitive") if nodes else "too many primitives to keep"
    return f"{', '.join(parts)}; {primitives}" if parts else primitives


def _costs(schedule: kernels.Schedule | None) -> list[Cost]:
    if not schedule or not schedule.seconds:
        return []
    seconds: dict[tuple[str, str, str], float] = collections.defaultdict(float)
    for kernel in schedule.kernels:
        for loop in kernel.loops:
            place = "".join(f"{origin.filename}:{origin.lineno}" for origin in loop.origins[:1])
            seconds[loop.name, place, loop.phase] += loop.seconds
    costs = (Cost(spent, spent / schedule.seconds, *key) for key, spent in seconds.items())
    return sorted(costs, reverse=True)


def _bytes(nodes: Iterable[ir.Node]) -> int:
    return sum(ir.TORCH_DTYPES[dtype].itemsize * math.prod(shape) for _, dtype, shape, _, _ in nodes)


def _memory(nodes: list[ir.Node], schedule: kernels.Schedule | None) -> str:
    outputs = [node for node in nodes if node[0] == "output"]
    fresh = _bytes(node for node in outputs if node[4][1] == ir.FRESH)
    parts = [
        f"reads {size(_bytes(node for node in nodes if node[0] == 'input'))}",
        f"overwrites {size(_bytes(outputs) - fresh)}",
        f"makes {size(fresh)} of new tensors",
    ]
    return ", ".join([*parts, f"works in {size(schedule.work_bytes)}"] if schedule else parts)


def _optimizers(origins: Origins, nodes: list[ir.Node], schedule: kernels.Schedule | None) -> list[Finding]:
    def call_of(origin: Origin | None) -> Origin | None:
        """All the operators of one `step` count as one call."""
        return origin._replace(operator="") if origin and origin.optimizer else None

    def is_of(call: Origin, loop: kernels.Loop) -> bool:
        return call in map(call_of, loop.origins)

    stored = [(origins.of(node[3][0]), node) for node in nodes if node[0] == "output"]
    gradients = _bytes(
        node for origin, node in stored if origin and origin.phase != FORWARD and not origin.optimizer
    )
    findings = []
    for call, count in collections.Counter(filter(None, map(call_of, origins.calls))).items():
        how = "one fused update" if call.is_fused else f"{counted(count, 'operator')}, fused like any others"
        written = [node for origin, node in stored if call_of(origin) == call]
        what = f"{counted(len(written), 'tensor')} ({size(_bytes(written))})"
        clauses = [f"{call.optimizer}: {how}, which writes {what}"]
        if schedule:
            is_update = functools.partial(is_of, call)
            loops = sum(is_update(x) and not x.multiplies for x in schedule.loops)
            clauses[0] += f" in {counted(loops, 'generated loop')}"
            clauses += _update_fusions(schedule, is_update)
        clauses.append(
            f"{size(gradients)} of gradients outlive the graph"
            if gradients
            else "no gradient outlives the graph"
        )
        findings.append(
            _finding(call, "; ".join(clauses), advice.STORED_GRADIENTS * (gradients >= _WORTH_NOT_STORING))
        )
    return findings
