"""Problems of the catalogue's ops, with no kernel behind them."""

from workers.cases.matrix import Matrix
from workers.model.case import Case, Shape
from workers.model.kernel import Kernel, Launch
from workers.oracle.generator import InputGenerator


def _kernel(op, dtype):
    variant = op.variant(dtype or op.default_dtype)
    launch = Launch(op.name)
    return Kernel(
        name=op.name, op=op.name, backend="c", forward=launch, backward=launch, variants=(variant,)
    )


def generate(op, case, dtype=None, seed=0):
    kernel = _kernel(op, dtype)
    generator = InputGenerator(kernel, kernel.variants[0], op, seed)
    return generator.generate(case, op.geometry(case.shape, case.attrs))


def pose_flat(op, size, inputs, dtype=None, seed=0, **attrs):
    return generate(op, Case(Shape((size,)), op.default_attrs | attrs, inputs), dtype, seed)


def small_cases(op, direction, largest_work=5000):
    kernel = _kernel(op, None)
    matrix = Matrix(kernel, kernel.variants[0], "quick")
    wanted = (case for case in matrix if case.direction == direction)
    return (case for case in wanted if 0 < matrix.work(case) <= largest_work)
