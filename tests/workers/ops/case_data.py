"""Inputs and expected outputs of the catalogue's ops, with no kernel behind them."""

from workers.cases.matrix import Matrix
from workers.model.case import Case, Shape
from workers.model.kernel import Kernel, Launch
from workers.ops import op_of_build
from workers.oracle.generator import InputGenerator


def bare_kernel(op, dtype=None):
    """A kernel that can be planned but not built, and its variant."""
    variant = op.variant(dtype or op.default_dtype)
    launches = {"forward": Launch("f"), "backward": Launch("b") if op.differentiable else None}
    return Kernel(name="k", op=op.name, backend="python", variants=(variant,), **launches), variant


def generate(op, case, dtype=None, seed=0):
    kernel, variant = bare_kernel(op.logical or op, dtype)
    op = op_of_build(op, variant)
    generator = InputGenerator(kernel, variant, op, seed)
    return generator.generate(case, op.geometry(case.shape, case.attrs))


def generate_flat(op, size, inputs, dtype=None, seed=0, **attrs):
    return generate(op, Case(Shape((size,)), op.default_attrs | attrs, inputs), dtype, seed)


def small_cases(op, direction, largest_work=5000):
    matrix = Matrix(*bare_kernel(op.logical or op), "quick")
    wanted = (case for case in matrix if case.direction == direction)
    return (case for case in wanted if 0 < matrix.work(case) <= largest_work)
