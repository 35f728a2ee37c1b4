"""Runs many instructions in one kernel, each on edge values and on random ones."""

import random
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from tests.workers.ptx import exact
from tests.workers.ptx.launching import aligned, entry, header, launch
from workers.ptx import Module

THREADS = 384


class Row(NamedTuple):
    text: str
    """An opcode, or statements in which D is the result and A, B, C and E are the inputs."""
    result: str
    inputs: str
    expected: Callable
    """From integers to an integer, and from the bits of floats to bits. None is any NaN."""


def bits_in(kind):
    if kind.endswith("x2"):
        return 2 * bits_in(kind[:-2])
    if kind in ("pred", "count", "tf32"):
        return 1 if kind == "pred" else 32
    return exact.width(kind) if kind in exact.FORMATS else int(kind[1:])


@cache
def values(kind, position):
    """The first two positions go through all pairs of 16 edge values."""
    draw, bits = random.Random(f"{kind} {position}"), bits_in(kind)
    top = 1 << bits - 1
    if kind.endswith("x2"):
        low = values(kind[:-2], position)
        return [a | b << bits // 2 for a, b in zip(low, reversed(low), strict=True)]
    if kind == "pred":
        return [draw.getrandbits(1) for _ in range(THREADS)]
    if kind == "count":
        edges = [0, 1, 7, 8, 15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 258, 2**32 - 1]
        rest = [draw.randrange(40) for _ in range(THREADS - 256)]
    elif kind in exact.FORMATS:
        infinity, normal = exact.infinity_bits(kind), 1 << exact.FORMATS[kind][1]
        edges = [0, top, 1, top | normal - 1, normal, infinity - 1, infinity, top | infinity]
        edges += [top - 1, exact.encode(kind, 1) + 1]
        edges += [exact.encode(kind, x) for x in (1, -1, 0.5, 2.5, -3.5, 2.0**31)]
        near = [draw.gauss(0, 1) * 2 ** draw.randint(-4, 9) for _ in range(64)]
        # These lie halfway between two values of a narrower format, or just beside that.
        ties = [1 + 2.0**-p * odd for p in (3, 4, 8, 11, 24) for odd in (1, 3, 1 + 2.0**-12)]
        ties += [65520, -65519.99, 464, 2.0**-25, -(2.0**-24) * 1.5, 2.0**63, -(2.0**63), 255.5]
        rest = [exact.encode(kind, x) for x in near + ties]
        rest += [draw.getrandbits(bits) for _ in range(THREADS - 256 - len(rest))]
    else:
        edges = [0, 1, 2, 3, 7, 127, 128, 255, top - 1, top, top + 1, -1, -2, -7, -129, top // 2]
        rest = [draw.getrandbits(bits) >> draw.choice([0, 0, 5]) for _ in range(THREADS - 257)]
        rest.append(top // 2 + (top >> 9) + 1)  # Rounding this twice would be wrong.
    indices = [(i, i // 16, i + 3 * (i // 16), 5 * i + i // 16)[position] % 16 for i in range(256)]
    found = [value % (1 << bits) for value in [*(edges[i] for i in indices), *rest]]
    return [value - 2 * (value & top) for value in found] if kind[0] == "s" else found


def _register(kind):
    return "pred" if kind == "pred" else f"b{max(bits_in(kind), 16)}"


def _columns(rows):
    return sorted({(kind, i) for row in rows for i, kind in enumerate(row.inputs.split())})


def ptx_of(rows):
    lines = ["mad.wide.u32 x1, tid, 8, a; mad.wide.u32 x2, tid, 8, b;"]
    for index, (kind, position) in enumerate(_columns(rows)):
        name, place = f"in_{kind}_{position}", f"[x1+{8 * THREADS * index}]"
        lines.append(f".reg .{_register(kind)} {name};")
        if kind == "pred":
            lines.append(f"ld.global.u32 r1, {place}; setp.ne.u32 {name}, r1, 0;")
        else:
            lines.append(f"ld.global.{_register(kind)} {name}, {place};")
    for index, row in enumerate(rows):
        names = {"ABCE"[i]: f"in_{kind}_{i}" for i, kind in enumerate(row.inputs.split())}
        text = row.text if " " in row.text else f"{row.text} D, {', '.join(names)};"
        text = text.replace(".NaN", ".nan!").translate(str.maketrans(names)).replace("nan!", "NaN")
        place, register = f"[x2+{8 * THREADS * index}]", _register(row.result)
        store = f"st.global.{register} {place}, D;"
        if row.result == "pred":
            store = f"selp.u32 r1, 1, 0, D; st.global.u32 {place}, r1;"
        lines.append(f"{{ .reg .{register} D; {text} {store} }}")
    return header(89) + entry("\n".join(lines))


def results_of(rows):
    """For each row, its inputs and the bits of its result, in each thread."""
    inputs = aligned([[x % 2**64 for x in values(*column)] for column in _columns(rows)], np.uint64)
    outputs = aligned(np.zeros((len(rows), THREADS), np.uint64))
    launch(Module(ptx_of(rows)), "k", 1, THREADS, inputs, outputs)
    for row, got in zip(rows, outputs.tolist(), strict=True):
        columns = (values(kind, i) for i, kind in enumerate(row.inputs.split()))
        yield row, zip(zip(*columns, strict=True), got, strict=True)


def _agrees(kind, got, expected):
    if isinstance(expected, list):
        half = bits_in(kind) // 2
        parts = (got % (1 << half), got >> half)
        return all(map(_agrees, [kind.removesuffix("x2")] * 2, parts, expected))
    if expected is None:
        return np.isnan(exact.decode(kind.replace("tf32", "f32"), got))
    return (got - expected) % (1 << bits_in(kind)) == 0


def mistakes(rows):
    """The first wrong result of each row. A list of expected values is a pair, low half first."""
    found = []
    for row, results in results_of(rows):
        for inputs, got in results:
            if not _agrees(row.result, got, expected := row.expected(*inputs)):
                found.append(f"{row.text} of {list(map(hex, inputs))}: {got:#x}, not {expected}")
                break
    return found
