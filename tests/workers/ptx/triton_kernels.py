"""Ordinary Triton kernels, each with its arguments and what it should make of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from scipy import special
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.workers.ptx.launching import aligned, launch
from workers.ptx import Module

TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int32": "i32"}


class Example(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: list
    """The first is the result."""
    constants: dict
    expected: Callable
    """From the other arguments, with arrays in float64."""

    def build(self):
        """Specialised as Triton would at a launch."""
        arrays = [isinstance(each, np.ndarray) for each in self.arguments]
        types = [
            f"*{TYPES[each.dtype.name]}" if is_array else "i32"
            for each, is_array in zip(self.arguments, arrays, strict=True)
        ]
        types += ["constexpr"] * len(self.constants)
        signature = dict(zip(self.kernel.arg_names, types, strict=True))
        hints = {
            (i,): [["tt.divisibility", 16]]
            for i, each in enumerate(self.arguments)
            if arrays[i] or each % 16 == 0
        }
        source = ASTSource(self.kernel, signature, self.constants, hints)
        return triton.compile(source, GPUTarget("cuda", 80, 32), {"enable_fp_fusion": True})

    def compile(self):
        """A function that launches it on the engine."""
        compiled = self.build()
        module, facts = Module(compiled.asm["ptx"]), compiled.metadata
        shape = (facts.name, self.grid, 32 * facts.num_warps)
        return lambda seed=0: launch(
            module, *shape, *self.arguments, shared=facts.shared, seed=seed
        )


@triton.jit
def add(z, x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(z + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def gelu(y, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + at, at < n).to(tl.float32)
    tl.store(y + at, 0.5 * v * (1 + tl.erf(v * 0.7071067811865476)), at < n)


@triton.jit
def softmax(y, x, n, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + column
    v = tl.load(x + at, column < n, -float("inf")).to(tl.float32)
    e = tl.exp(v - tl.max(v))
    tl.store(y + at, e / tl.sum(e), column < n)


@triton.jit
def rms_norm(y, x, weight, n, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + column
    v = tl.load(x + at, column < n, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(v * v) / n + 1e-6)
    tl.store(y + at, v * scale * tl.load(weight + column, column < n), column < n)


@triton.jit
def running_sum(y, x, n, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + column
    tl.store(y + at, tl.cumsum(tl.load(x + at, column < n, 0).to(tl.float32), 0), column < n)


@triton.jit
def transpose(y, x, n, BLOCK: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tile = tl.load(x + row[:, None] * n + column[None, :])
    tl.store(y + column[:, None] * n + row[None, :], tl.trans(tile))


@triton.jit
def matmul(c, a, b, n, BLOCK: tl.constexpr, DEPTH: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, n, DEPTH):
        k = start + tl.arange(0, DEPTH)
        left = tl.load(a + row * n + k[None, :], (row < n) & (k[None, :] < n), 0)
        right = tl.load(b + k[:, None] * n + column, (k[:, None] < n) & (column < n), 0)
        total = tl.dot(left, right, total)
    tl.store(c + row * n + column, total, (row < n) & (column < n))


@triton.jit
def attention(o, q, k, v, n, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    rows, across = tl.arange(0, BLOCK)[:, None], tl.arange(0, WIDTH)[None, :]
    own = (tl.program_id(0) * BLOCK + rows) * WIDTH + across
    query = tl.load(q + own)
    best = tl.full((BLOCK,), -float("inf"), tl.float32)
    weight, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK, WIDTH), tl.float32)
    for start in range(0, n, BLOCK):
        at = (start + rows) * WIDTH + across
        scores = tl.dot(query, tl.trans(tl.load(k + at))) / 8
        higher = tl.maximum(best, tl.max(scores, 1))
        shares, decay = tl.exp(scores - higher[:, None]), tl.exp(best - higher)
        total = tl.dot(shares.to(query.dtype), tl.load(v + at), total * decay[:, None])
        weight, best = weight * decay + tl.sum(shares, 1), higher
    tl.store(o + own, total / weight[:, None])


def examples(dtype, rows, n):
    """By name. `rows` and `n` are multiples of 32 and 64."""
    draw = np.random.default_rng(0).normal

    def arrays(count, *shape):
        return [aligned(draw(size=shape), dtype) for _ in range(count)]

    def rms(x, weight, n):
        return x * weight / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6)

    size, row, side = rows * n, {"BLOCK": triton.next_power_of_2(n)}, min(n, 256)
    flat, tile = ((-(-size // 1024),), {"BLOCK": 1024}), (side // 64, side // 64)
    found = [
        Example(add, flat[0], [*arrays(3, size), size], flat[1], lambda x, y, n: x + y),
        Example(gelu, flat[0], [*arrays(2, size), size], flat[1], lambda x, n: x * special.ndtr(x)),
        Example(
            softmax, (rows,), [*arrays(2, rows, n), n], row, lambda x, n: special.softmax(x, 1)
        ),
        Example(rms_norm, (rows,), [*arrays(2, rows, n), *arrays(1, n), n], row, rms),
        Example(running_sum, (rows,), [*arrays(2, rows, n), n], row, lambda x, n: x.cumsum(1)),
        Example(transpose, tile, [*arrays(2, side, side), side], {"BLOCK": 64}, lambda x, n: x.T),
        Example(
            matmul,
            tile,
            [*arrays(3, side, side), side],
            {"BLOCK": 64, "DEPTH": 32},
            lambda a, b, n: a @ b,
        ),
        Example(
            attention,
            tile[:1],
            [*arrays(4, side, 64), side],
            {"BLOCK": 64, "WIDTH": 64},
            lambda q, k, v, n: special.softmax(q @ k.T / 8, 1) @ v,
        ),
    ]
    return {each.kernel.__name__: each for each in found}


@triton.jit
def double_in_place(x, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 2 * tl.load(x + at))


@triton.jit
def sum_under_lock(total, lock, x, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + at, tl.load(total + at) + tl.load(x + tl.program_id(0) * BLOCK + at))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def sum_by_atomics(total, lock, x, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.atomic_add(total + at, tl.load(x + tl.program_id(0) * BLOCK + at))


@triton.jit
def sum_without_lock(total, lock, x, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(total + at, tl.load(total + at) + tl.load(x + tl.program_id(0) * BLOCK + at))


@triton.jit
def take_number(y, counter, BLOCK: tl.constexpr):
    number = tl.load(counter)
    tl.store(counter, number + 1)
    tl.store(y + tl.arange(0, BLOCK), number)


@triton.jit
def reverse_through_memory(y, scratch, x, BLOCK: tl.constexpr, WAITS: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(scratch + at, tl.load(x + at))
    if WAITS:
        tl.debug_barrier()
    tl.store(y + at, tl.load(scratch + BLOCK - 1 - at))
