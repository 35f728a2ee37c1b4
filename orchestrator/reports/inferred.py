"""Words what was inferred from a reference and its example, for the user to correct."""

import math
from collections import defaultdict
from collections.abc import Iterator

from orchestrator.reports.text import counted
from workers.model.function import FunctionSpec, ValueRule

STRUCTURES = {
    "lower": "lower triangular",
    "upper": "upper triangular",
    "halves": "with two equal halves",
    "pairs": "in equal pairs",
}
MAX_NAMED = 6


def inferred_facts(spec: FunctionSpec) -> Iterator[tuple[str, str]]:
    """Labelled lines."""
    given = [each for each in spec.shapes if each.role == "given"]
    columns = zip(spec.dims, zip(*(each.sizes for each in given), strict=True), strict=True)
    free = ", ".join(
        f"{name} = {min(sizes)}" + f" to {max(sizes)}" * (min(sizes) < max(sizes))
        for name, sizes in columns
    )
    source = counted(len(given), "workload") if given[0].profile else "the example"
    derived = f"; {', '.join(spec.derived)} follow from those" if spec.derived else ""
    yield "free dims", f"{free} in {source}{derived}" if free else "none"
    alike: dict[str, list[str]] = defaultdict(list)
    for name, rule in spec.rules.items():
        alike[_values(rule)].append(name)
    yield "values", "; ".join(f"{_some(names)}: {text}" for text, names in alike.items())
    if spec.changed:
        yield "in place", ", ".join(f"{old} becomes {new}" for new, old in spec.changed.items())
    if spec.clobbered:
        yield "clobbers", ", ".join(spec.clobbered)
    yield from (("note", note) for note in spec.notes)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more


def _values(rule: ValueRule) -> str:
    size = "{}.shape({})".format(*rule.axes[0]) if rule.axes else rule.limit
    match rule.kind:
        case "parameter":
            return "the module's own, and drawn ones"
        case "scalar":
            return "as in the example"
        case "probabilities":
            return "rows that add up to 1"
        case "offsets":
            return f"offsets from 0 to {size or rule.high}"
        case "counts":
            return f"counts that add up to {size}"
        case "levels":
            levels = sorted(set(rule.values))
            text = " or ".join(f"{v:g}" for v in levels) if len(levels) < 4 else "the example's"
        case "integers":
            high = f"{size}{'' if rule.reaches_size else ' - 1'}" if size else rule.high
            text = f"{'distinct ' * bool(rule.distinct)}integers from {rule.low} to {high}"
            text += f", at most {rule.most}" if rule.most and size else ""
            text += f", or {rule.fill:g}" if rule.fill is not None else ""
        case _:
            is_bounded = math.isfinite(rule.low) or math.isfinite(rule.high)
            text = f"from {rule.low:g} to {rule.high:g}" if is_bounded else "any"
    return f"{text}, {STRUCTURES.get(rule.structure, rule.structure)}" if rule.structure else text
