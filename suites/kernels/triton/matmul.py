"""A tiled matrix product in Triton, for operands with any strides."""

import triton
import triton.language as tl


@triton.jit
def matmul_kernel(
    a_ptr, b_ptr, y_ptr, m, k, n, a_strides, b_strides, TILE: tl.constexpr, DEPTH: tl.constexpr
):
    # One grid axis, since the second and the third end at 65,535.
    across = tl.cdiv(n, TILE)
    row = (tl.program_id(0) // across).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH).to(tl.int64)
        a_at = row * a_strides[0] + inner[None, :] * a_strides[1]
        b_at = inner[:, None] * b_strides[0] + column * b_strides[1]
        a = tl.load(a_ptr + a_at, (row < m) & (inner[None, :] < k), 0)
        b = tl.load(b_ptr + b_at, (inner[:, None] < k) & (column < n), 0)
        total = tl.dot(a, b, total, input_precision="ieee")  # The default for float32 is tf32.
    tl.store(y_ptr + row * n + column, total, (row < m) & (column < n))


def matmul(a, b, TILE=64, DEPTH=64):
    (m, k), n = a.shape, b.shape[1]
    y = a.new_empty(m, n)
    tiles = triton.cdiv(m, TILE) * triton.cdiv(n, TILE)
    matmul_kernel[(tiles,)](a, b, y, m, k, n, a.stride(), b.stride(), TILE, DEPTH)
    return y


def matmul_grad(a, b, dy, **tiles):
    return matmul(dy, b.T, **tiles), matmul(a.T, dy, **tiles)
