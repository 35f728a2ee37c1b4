"""Elementwise Triton kernels, over dense tensors of one shape."""

import torch
import triton
import triton.language as tl

BLOCK = 4096


def launch(kernel, *inputs):
    inputs = [tensor.contiguous() for tensor in torch.broadcast_tensors(*inputs)]
    result = torch.empty_like(inputs[0])
    n = result.numel()
    kernel[(triton.cdiv(n, BLOCK),)](*inputs, result, n, BLOCK)
    return result


@triton.jit
def block(n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return offsets, offsets < n


@triton.jit
def add_kernel(a_ptr, b_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at, inside = block(n, BLOCK)
    tl.store(y_ptr + at, tl.load(a_ptr + at, inside) + tl.load(b_ptr + at, inside), inside)


def add(a, b):
    return launch(add_kernel, a, b)


@triton.jit
def relu6_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at, inside = block(n, BLOCK)
    x = tl.load(x_ptr + at, inside).to(tl.float32)
    tl.store(y_ptr + at, tl.clamp(x, 0.0, 6.0, propagate_nan=tl.PropagateNan.ALL), inside)


@triton.jit
def relu6_grad_kernel(x_ptr, dy_ptr, dx_ptr, n, BLOCK: tl.constexpr):
    at, inside = block(n, BLOCK)
    x = tl.load(x_ptr + at, inside)
    tl.store(dx_ptr + at, tl.where((x > 0) & (x < 6), tl.load(dy_ptr + at, inside), 0), inside)


def relu6(x):
    return launch(relu6_kernel, x)


def relu6_grad(x, dy):
    return launch(relu6_grad_kernel, x, dy)


@triton.jit
def sigmoid_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at, inside = block(n, BLOCK)
    tl.store(y_ptr + at, tl.sigmoid(tl.load(x_ptr + at, inside).to(tl.float32)), inside)


@triton.jit
def sigmoid_grad_kernel(x_ptr, dy_ptr, dx_ptr, n, BLOCK: tl.constexpr):
    at, inside = block(n, BLOCK)
    y = tl.sigmoid(tl.load(x_ptr + at, inside).to(tl.float32))
    tl.store(dx_ptr + at, tl.load(dy_ptr + at, inside) * y * (1 - y), inside)


def sigmoid(x):
    return launch(sigmoid_kernel, x)


def sigmoid_grad(x, dy):
    return launch(sigmoid_grad_kernel, x, dy)
