"""Finds the suite keys under which a group's failures would pass, such as `finite = true`."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from workers.backends import find_backend
from workers.cases.scope import supports
from workers.model.case import Case
from workers.model.kernel import MemoryContract
from workers.model.result import FAILING
from workers.triage.fresh import generated, resized, spread
from workers.triage.trials import OutOfTime, TrialRunner, dtype_of

ENOUGH_TRIED = 12
"""If time runs out after so many failures were explained, the hint is given with that number."""
FRESH_TRIED = 10
"""A key is tried on so many of the smallest fresh cases, and on as many larger ones."""
MAX_INSIDE = 300
PASSES = 8
"""The cases inside a `where` are tried in passes from small to large, as time may run out."""
OVERREADS = (4, 8, 16, 32, 64, 128, 256, 512)
ALIGNMENTS = (16, 32, 64, 128)
RANGES = (1e30, 1e18, 1e9, 1e4, 700.0, 80.0, 40.0)
"""A narrower range would explain away plain mistakes."""
CLEARLY_BELOW = 1.01
"""A factor larger than any dtype's rounding of a range's end."""
ABOUT_VALUES = ("value", "gradient", "golden")

Keys = dict[str, Any]


class Convention(NamedTuple):
    """Something that a kernel may do on purpose, and the suite keys that declare it."""

    meaning: str
    """The words that follow `If the kernel` in the hint."""
    steps: Sequence[Keys]
    """Values of the keys to try. Each allows more than the one before it."""


def explaining_keys(trials: TrialRunner, failed: Sequence[Case]) -> str | None:
    """Raises `OutOfTime`."""
    unmixed = [case for case in failed if trials.is_unmixed(case)] or failed
    # The cheapest, then some from all over, so that a wrong guess ends early.
    early = list(spread(unmixed[: len(unmixed) * 3 // 4 + 1], ENOUGH_TRIED))
    cases = early + [case for case in unmixed if case not in early]

    @cache
    def fresh() -> list[Case]:
        others = resized(trials, unmixed)
        chosen = [*others[:FRESH_TRIED], *spread(others[FRESH_TRIED:-FRESH_TRIED], FRESH_TRIED)]
        return [c for c in chosen if trials.fails_alike(trials.run(c)) and trials.is_unmixed(c)]

    for convention in _conventions(trials):
        keys, explained = _explain(trials, convention, cases, fresh)
        if keys is not None:
            which = "every one of these failures"
            if explained < len(cases):
                which = f"all {explained} of these failures that there was time to try"
            text = " and ".join(f"`{key} = {_toml(value)}`" for key, value in keys.items())
            return f"If the kernel {convention.meaning}, declare {text}: that explains {which}."
    return None


def offset_hint(trials: TrialRunner) -> str | None:
    """The hint, if the smallest case passes with strides that are only a little wider."""
    if trials.best.layout != "far" or not trials.run(replace(trials.best, layout="stepped")).held:
        return None
    is_native = find_backend(trials.kernel.backend).convention == "native"
    widened = "(int64_t)row * stride" if is_native else "row.to(tl.int64) * stride"
    where = _toml((*trials.kernel.where, "layout != 'far'"))
    return (
        "It passes with small strides, so an offset seems to be computed in 32 bits. Widen the "
        f"index first, as in `{widened}`. If the kernel is not meant for tensors that span 2³¹ "
        f"elements or bytes, declare `where = {where}`."
    )


def where_hint(trials: TrialRunner, condition: str, is_alone: bool) -> str | None:
    """The hint, if the cases that the kernel would get under it pass. Raises `OutOfTime`."""
    kernel = replace(trials.kernel, where=(*trials.kernel.where, condition))
    inside = generated(trials, kernel)
    cases = list(spread(inside, MAX_INSIDE))
    passed, remaining = 0, ""
    try:
        for case in (case for start in range(PASSES) for case in cases[start::PASSES]):
            if not supports(kernel, trials.matrix.variant, trials.op, case):
                continue
            result = trials.observe(case)
            trials.runner.apply_xfail_rules(case, result)
            passed += result.status == "pass"
            if result.failure and result.status in FAILING:
                if is_alone or (trials.fails_alike(result) and not trials.recount(case)):
                    return None
                remaining = " The kernel's other failures remain."
    except OutOfTime:
        if passed < ENOUGH_TRIED:
            raise
    declare = f"declare `where = {_toml(kernel.where)}`.{remaining}"
    return f"If the kernel is not meant for these shapes, {declare}" if passed else None


def _explain(
    trials: TrialRunner, convention: Convention, cases: list[Case], fresh: Callable[[], list[Case]]
) -> tuple[Keys | None, int]:
    """The convention's first step under which the cases pass, and how many cases were tried."""
    steps, step, explained = convention.steps, 0, 0
    is_confirmed = False

    def in_turn() -> Iterator[Case]:
        nonlocal explained, is_confirmed
        for count, case in enumerate(cases, 1):
            yield case
            explained = count
            if count == min(ENOUGH_TRIED, len(cases)):
                yield from fresh()
                is_confirmed = True

    try:
        for case in in_turn():
            if not steps or not _passes(trials, case, steps[step]):
                if step >= len(steps) - 1 or not _passes(trials, case, steps[-1]):
                    return None, 0
                later = range(step + 1, len(steps) - 1)
                passing = (at for at in later if _passes(trials, case, steps[at]))
                step = next(passing, len(steps) - 1)
    except OutOfTime:
        if not is_confirmed:
            raise
    with suppress(OutOfTime):  # A kernel that is wrong only now and then passes under anything.
        if not trials.fails_alike(trials.run(cases[0])):
            return None, 0
    return steps[step], explained


def _passes(trials: TrialRunner, case: Case, keys: Keys) -> bool:
    about_memory = {key: keys[key] for key in keys if key in MemoryContract.__struct_fields__}
    about_numerics = {key: keys[key] for key in keys if key not in about_memory}
    numerics = replace(trials.kernel.numerics, **about_numerics)
    memory = replace(trials.kernel.memory, **about_memory)
    return trials.run(case, numerics, memory).held


def _conventions(trials: TrialRunner) -> Iterator[Convention]:
    """The conventions that might explain this failure, the most specific first."""
    yield from _memory_conventions(trials)
    check = trials.failure.check
    if trials.failure.cause in ("nondeterministic", "same_as_fails"):
        return
    if check in ("memory", "race") and trials.failure.cause != "out_of_memory":
        return
    read = trials.op.read_and_written(trials.best.direction)[0]
    floats = [name for name in read if dtype_of(trials.matrix, name).kind == "float"]
    numerics = trials.kernel.numerics
    if (floats or trials.op.formats) and not numerics.finite:
        yield Convention("is not meant for NaN and infinities", [{"finite": True}])
    if check in ABOUT_VALUES:
        yield from _format_conventions(trials)
        yield from _rounding_conventions(trials)
    inputs = [name for name in floats if name not in trials.op.primal_of and trials.is_free(name)]
    yield from _range_conventions(trials, [name for name in inputs if name not in numerics.domain])


def _format_conventions(trials: TrialRunner) -> Iterator[Convention]:
    numerics, cause = trials.kernel.numerics, trials.failure.cause
    for ties in ("even", "away", "toward_zero", "up", "down") if cause == "code" else ():
        yield Convention("is meant to round ties otherwise", [{"ties": ties}])
    if cause == "scale" and not numerics.min_scale:
        steps = [{"min_scale": 10.0**power} for power in range(-12, -3)]
        yield Convention("is meant to keep scales above a least one", steps)
    outputs = [tensor.name for tensor in trials.op.parsed.outputs]
    for name, format in trials.op.formats.items():
        if name not in outputs and format.codes.dtype == "int8":
            domain = numerics.domain | {f"{name}_{format.codes.name}": (-127, 127)}
            yield Convention("is not meant for the code -128", [{"domain": domain}])


def _range_conventions(trials: TrialRunner, inputs: list[str]) -> Iterator[Convention]:
    """A `domain` for each input, and for all. It must exclude the smallest failing case too."""
    smallest = trials.tensors_of(trials.best) if trials.best.values else None
    for names in dict.fromkeys([*((name,) for name in inputs), tuple(inputs)] if inputs else ()):
        reach = math.inf
        if smallest:
            sizes = (np.abs(smallest[name].astype(np.float64)).max(initial=0) for name in names)
            reach = max(np.nan_to_num(size, nan=math.inf, posinf=math.inf) for size in sizes)
        ends = [end for end in RANGES if end * CLEARLY_BELOW < reach]
        declared = trials.kernel.numerics.domain
        steps = [{"domain": declared | dict.fromkeys(names, (-end, end))} for end in ends]
        yield Convention("is meant for a limited range", steps)


def _memory_conventions(trials: TrialRunner) -> Iterator[Convention]:
    failure, memory = trials.failure, trials.kernel.memory
    read, written = trials.op.read_and_written(trials.best.direction)
    if failure.cause in ("overread", "out_of_bounds"):
        steps = [{"overread": size} for size in OVERREADS if size > memory.overread]
        yield Convention("may read past the end of a tensor", steps)
    elif failure.cause == "misaligned" or (
        failure.check == "launch" and failure.cause != "timeout"
    ):
        steps = [{"align": size} for size in ALIGNMENTS if size > memory.align]
        yield Convention("needs aligned tensors", steps)
    elif failure.cause == "input_changed":
        clobbers = (*memory.clobbers, failure.tensor)
        yield Convention("may overwrite that input", [{"clobbers": clobbers}])
        others = [name for name in read if name not in clobbers]
        for more in dict.fromkeys([*((name,) for name in others), tuple(others)] if others else ()):
            yield Convention("may overwrite these inputs", [{"clobbers": (*clobbers, *more)}])
    elif failure.cause in ("reads_output", "unwritten") and failure.tensor:
        if any(name in trials.op.formats for name in written):  # Nothing adds to packed codes.
            return
        choices = dict.fromkeys([(*memory.accumulates, failure.tensor), tuple(written)])
        for names in choices:
            yield Convention("is meant to add to its output", [{"accumulates": names}])


def _rounding_conventions(trials: TrialRunner) -> Iterator[Convention]:
    numerics = trials.kernel.numerics
    written = trials.op.read_and_written(trials.best.direction)[1]
    output = dtype_of(trials.matrix, trials.failure.tensor or written[0])
    first = dtype_of(trials.matrix, trials.op.parsed.tensors[0].name)
    if numerics.subnormals == "keep":
        yield Convention("is meant to flush subnormals to zero", [{"subnormals": "flush"}])
    if not numerics.saturate:
        yield Convention("is meant to clamp what overflows", [{"saturate": True}])
    if numerics.rounding == "nearest":
        steps = [{"rounding": "toward_zero"}, {"rounding": "any"}]
        yield Convention("is not meant to round to nearest", steps)
    fast_math: Keys = {"finite": True, "subnormals": "flush"}
    if numerics.subnormals == "keep" and not numerics.finite:
        yield Convention("is meant as fast maths", [fast_math])
    if output.kind != "float" or numerics.tolerance:
        return
    if trials.op.flops and first.size >= 4 and not numerics.operands:
        steps = [{"operands": "tf32"}, {"operands": "bfloat16"}]
        yield Convention("is meant to round its operands", steps)
    narrower = {"float64": "float32", "float16": "float16", "bfloat16": "bfloat16"}.get(first.name)
    if narrower and not numerics.compute:
        yield Convention("is meant to compute in a narrow type", [{"compute": narrower}])
    # Beyond half of the digits, an error is no matter of accuracy.
    ulps = [2**power for power in range(output.digits // 2) if 2**power > numerics.ulps]
    yield Convention("is meant to be less accurate", [{"ulps": count} for count in ulps])
    if numerics.subnormals == "keep" and not numerics.finite:
        yield Convention("is meant as fast maths", [fast_math | {"ulps": count} for count in ulps])


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_toml(item)}' for key, item in value.items())} }}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return f"{value:g}" if isinstance(value, float) else json.dumps(value)
