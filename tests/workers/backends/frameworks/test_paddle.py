import subprocess
import sys

import pytest

from tests.support import SUITES, need
from tests.workers.backends.frameworks.running import run_kernels

pytestmark = pytest.mark.extras

SOURCE = """
import paddle

def right_only_if_static(x):
    return -x + float(paddle.in_dynamic_mode())

def right_only_if_dense(x):
    return -x + float(not x.is_contiguous())

def casts_by_mistake(x):
    return paddle.erf(x.astype("bool"))

def half_slope(x):
    frozen = x * 1
    frozen.stop_gradient = True
    return -(x + frozen) / 2
"""
SUITE = f"""
op = "neg"
shapes = [[5, 7]]
inputs = ["normal"]
layouts = ["contiguous"]
modes = ["dynamic", "static"]

[[kernel]]
name = "layouts"
op = "mul"
entry = "paddle:multiply"
dtypes = ["bfloat16", "float32"]
layouts = ["contiguous", "offset", "transposed", "stepped", "broadcast"]

[[kernel]]
name = "strides"
entry = "right_only_if_dense"
modes = ["dynamic"]
directions = ["forward"]
layouts = ["contiguous", "transposed"]

[[kernel]]
name = "modes"
entry = "right_only_if_static"
directions = ["forward"]

[[kernel]]
name = "half_slope"
entry = "half_slope"

[[kernel]]
name = "lacking"
op = "tanh"
entry = "paddle:tanh"
dtypes = ["float8_e5m2"]

[[kernel]]
name = "mistaken"
op = "erf"
entry = "casts_by_mistake"
directions = ["forward"]

[[kernel]]
name = "poisson"
op = "poisson"
entry = "paddle:poisson"
shapes = [[4096]]

[[kernel]]
name = "cvm"
op = "cvm"
source = "{SUITES / "kernels/frameworks/paddle_ops.py"}"
shapes = [[9, 11, 4]]
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return run_kernels(tmp_path_factory.mktemp("paddle"), "paddle", SUITE, SOURCE)


def test_every_layout_passes_in_both_graphs_and_directions(kernels):
    assert kernels["layouts"].statuses == {"pass"}
    assert len(kernels["layouts"].results) == 2 * 2 * 5 * 2


def test_strides_reach_a_dynamic_kernel(kernels):
    assert kernels["strides"].only("transposed").statuses == {"fail"}
    assert kernels["strides"].statuses == {"pass", "fail"}


def test_the_static_mode_traces_a_graph(kernels):
    assert kernels["modes"].only("static").statuses == {"pass"}
    assert kernels["modes"].statuses == {"pass", "fail"}


def test_a_wrong_gradient_fails_in_both_graphs(kernels):
    outcome = kernels["half_slope"].only("backward")
    assert [result["check"] for result in outcome.results] == ["gradient", "gradient"]


def test_a_dtype_that_paddle_has_no_kernel_for_is_a_skip(kernels):
    assert kernels["lacking"].statuses == {"skip"}
    assert "float8_e5m2" in kernels["lacking"].messages


def test_a_dtype_that_the_entry_chose_by_mistake_is_no_skip(kernels):
    assert kernels["mistaken"].statuses == {"error"}
    assert "bool" in kernels["mistaken"].messages


@pytest.mark.parametrize("name", ["poisson", "cvm"])
def test_paddles_own_operators_pass_with_their_declared_gradients(kernels, name):
    assert kernels[name].statuses == {"pass"}
    assert kernels[name].only("static").directions == {"forward", "backward"}


def test_a_generator_can_be_put_at_a_seed_and_an_offset():
    """What a GPU's generator is given, tried on the CPU's, which has the same type."""
    need("paddle")
    script = """if True:
        import paddle
        from workers.backends.paddle.program import set_position
        generator = paddle.base.core.default_cpu_generator()
        set_position(generator, 2021, 20)
        assert generator.get_state().__getstate__()[1:3] == (2021, 20)
    """
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
