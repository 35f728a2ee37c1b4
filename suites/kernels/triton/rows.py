"""Triton kernels along the last axis. A program takes several short rows, or one long one."""

import math

import torch
import triton
import triton.language as tl

TILE = 8192


def launch(kernel, rows_like, *arguments):
    """Rows longer than a tile are walked in steps, so that any length fits in registers."""
    m, k = math.prod(rows_like.shape[:-1]), rows_like.shape[-1]
    columns = min(triton.next_power_of_2(max(k, 1)), TILE)
    rows = min(triton.next_power_of_2(max(m, 1)), TILE // columns)
    kernel[(triton.cdiv(m, rows),)](*arguments, m, k, rows, columns, num_warps=8)


@triton.jit
def tile(start, m, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = start + tl.arange(0, COLUMNS)[None, :]
    return row * k + column, (row < m) & (column < k)


@triton.jit
def softmax_kernel(x_ptr, y_ptr, m, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    top = tl.full((ROWS, 1), -float("inf"), tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, k, COLUMNS):
        at, inside = tile(start, m, k, ROWS, COLUMNS)
        x = tl.load(x_ptr + at, inside, -float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x, 1, keep_dims=True))
        shift = tl.where(new_top == -float("inf"), 0.0, new_top)  # A row may begin masked.
        total = total * tl.exp(top - shift) + tl.sum(tl.exp(x - shift), 1, keep_dims=True)
        top = new_top
    for start in range(0, k, COLUMNS):
        at, inside = tile(start, m, k, ROWS, COLUMNS)
        x = tl.load(x_ptr + at, inside).to(tl.float32)
        tl.store(y_ptr + at, tl.exp(x - top) / total, inside)


@triton.jit
def softmax_grad_kernel(y_ptr, dy_ptr, dx_ptr, m, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    dot = tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, k, COLUMNS):
        at, inside = tile(start, m, k, ROWS, COLUMNS)
        y = tl.load(y_ptr + at, inside, 0).to(tl.float32)
        dot += tl.sum(y * tl.load(dy_ptr + at, inside, 0), 1, keep_dims=True)
    for start in range(0, k, COLUMNS):
        at, inside = tile(start, m, k, ROWS, COLUMNS)
        y = tl.load(y_ptr + at, inside).to(tl.float32)
        tl.store(dx_ptr + at, y * (tl.load(dy_ptr + at, inside) - dot), inside)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        launch(softmax_kernel, x, x, y)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        dx = torch.empty_like(y)
        launch(softmax_grad_kernel, y, y, dy.contiguous(), dx)
        return dx


softmax = Softmax.apply


@triton.jit
def normalize_kernel(
    x_ptr, weight_ptr, bias_ptr, y_ptr, eps, m, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Layer norm in two passes; with no bias, RMS norm."""
    mean = tl.zeros((ROWS, 1), tl.float32)
    if bias_ptr is not None:
        for start in range(0, k, COLUMNS):
            at, inside = tile(start, m, k, ROWS, COLUMNS)
            mean += tl.sum(tl.load(x_ptr + at, inside, 0).to(tl.float32), 1, keep_dims=True)
        mean /= k
    squares = tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, k, COLUMNS):
        at, inside = tile(start, m, k, ROWS, COLUMNS)
        centred = tl.where(inside, tl.load(x_ptr + at, inside).to(tl.float32) - mean, 0.0)
        squares += tl.sum(centred * centred, 1, keep_dims=True)
    rstd = tl.rsqrt(squares / k + eps)
    for start in range(0, k, COLUMNS):
        at, inside = tile(start, m, k, ROWS, COLUMNS)
        column = start + tl.arange(0, COLUMNS)[None, :]
        y = (tl.load(x_ptr + at, inside).to(tl.float32) - mean) * rstd
        y *= tl.load(weight_ptr + column, column < k)
        if bias_ptr is not None:
            y += tl.load(bias_ptr + column, column < k)
        tl.store(y_ptr + at, y, inside)


def layer_norm(x, weight, bias, eps):
    x = x.contiguous()
    y = torch.empty_like(x)
    bias = None if bias is None else bias.contiguous()
    launch(normalize_kernel, x, x, weight.contiguous(), bias, y, eps)
    return y


def rms_norm(x, weight, eps):
    return layer_norm(x, weight, None, eps)
