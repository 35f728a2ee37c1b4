"""Quantised inputs are drawn as bits, within what the kernel declares."""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.workers.ops.case_data import bare_kernel
from workers.cases.matrix import Matrix
from workers.formats.elements import element
from workers.model.case import Case, Shape
from workers.model.kernel import Numerics
from workers.ops import all_ops
from workers.oracle.generator import InputGenerator

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def drawn(format, inputs, **numerics):
    kernel, variant = bare_kernel(all_ops()["dequantize"], format)
    op = Matrix(kernel, variant, "quick").op
    generator = InputGenerator(replace(kernel, numerics=Numerics(**numerics)), variant, op, 0)
    case = Case(Shape((96, 512)), inputs=inputs)
    return generator.generate(case, op.geometry(case.shape, {})).decoded.quantised["x"]


@pytest.mark.parametrize("format", ["q8_0", "q6_k", "mxfp4", "mxfp8", "nf4", "gptq_g128"])
def test_every_finite_code_occurs(format):
    tensor = drawn(format, "normal")
    kind = element(tensor.format.codes.dtype)
    finite = np.isfinite(kind.decode(np.arange(2**kind.bits)))
    assert np.unique(kind.encode(tensor.codes)).tolist() == np.flatnonzero(finite).tolist()


def test_extreme_scales_occur_unless_the_kernel_rules_them_out():
    scales = drawn("mxfp4", "special").fields["scale"]
    assert {2.0**-127, 2.0**127} <= {*scales.flat} and np.isnan(scales).any()
    tame = drawn("mxfp4", "special", finite=True, subnormals="flush").fields["scale"]
    assert tame.min() == 2.0**-126
    assert {0, 2.0**-24, 65504, np.inf} <= {*drawn("q4_0", "special").fields["d"].flat}


def test_sums_follow_codes_that_a_domain_has_moved():
    tensor = drawn("q8_k", "normal", domain={"x_q": (-127, 127)})
    assert tensor.codes.min() == -127
    assert (tensor.fields["bsums"].ravel() == tensor.codes.reshape(-1, 16).sum(1)).all()


def test_a_suites_distribution_is_quantised():
    values = drawn("q8_0", {"x": "uniform(2, 3)"}).values
    assert 1.98 < values.min() < values.max() < 3.02


def test_generated_shapes_are_whole_blocks():
    matrix = Matrix(*bare_kernel(all_ops()["quantized_linear"], "awq_g64"), "quick")
    sizes = np.array([case.shape.sizes for case in matrix])
    assert not (sizes % [1, 64, 8]).any() and {64, 128, 320} <= {*sizes[:, 1]}
