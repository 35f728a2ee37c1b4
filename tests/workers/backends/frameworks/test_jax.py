import pytest

from tests.workers.backends.frameworks.running import run_kernels

pytestmark = pytest.mark.extras

SOURCE = """
import time
import jax
import jax.numpy as jnp
from jax.experimental import pallas

def right_only_if_traced(x):
    return -x + (0 if isinstance(x, jax.core.Tracer) else 1)

def plus_zeros(x):
    return jnp.zeros(x.shape) - x

@jax.custom_vjp
def wrong_sign(x):
    return -x

wrong_sign.defvjp(lambda x: (-x, None), lambda saved, dy: (dy,))

def sort(x, descending):
    order = jnp.argsort(x, descending=descending)
    return jnp.take_along_axis(x, order, -1), order

def bernoulli(probs, key):
    return jax.random.bernoulli(key, probs).astype(probs.dtype)

def in_pallas(x):
    def kernel(x, y):
        y[...] = -x[...]

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)

def on_the_host(x):
    return jax.pure_callback(lambda x: -x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

def slow_to_trace(x):
    time.sleep(4)
    return -x
"""
SUITE = """
op = "neg"
shapes = [[5, 7]]
inputs = ["normal"]
modes = ["eager", "jit"]

[[kernel]]
name = "dtypes"
entry = "jax.numpy:negative"
dtypes = ["float8_e4m3fn", "bfloat16", "float64", "int64"]

[[kernel]]
name = "narrow"
entry = "plus_zeros"

[[kernel]]
name = "modes"
entry = "right_only_if_traced"
directions = ["forward"]

[[kernel]]
name = "wrong_sign"
entry = "wrong_sign"

[[kernel]]
name = "sort"
op = "sort"

[[kernel]]
name = "sampler"
op = "bernoulli"
shapes = [[4096]]

[[kernel]]
name = "in_pallas"
entry = "in_pallas"

[[kernel]]
name = "on_the_host"
entry = "on_the_host"

[[kernel]]
name = "slow"
entry = "slow_to_trace"
modes = ["jit"]
directions = ["forward"]
timeout = 2
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return run_kernels(tmp_path_factory.mktemp("jax"), "jax", SUITE, SOURCE)


def test_narrow_and_64_bit_dtypes_keep_their_width(kernels):
    assert kernels["dtypes"].statuses == {"pass"}
    assert len({result["dtype"] for result in kernels["dtypes"].results}) == 4


def test_a_float32_kernel_is_not_promoted_by_an_earlier_float64_one(kernels):
    assert kernels["narrow"].statuses == {"pass"}


def test_jit_traces_the_entry_and_eager_does_not(kernels):
    assert kernels["modes"].only("jit").statuses == {"pass"}
    assert kernels["modes"].statuses == {"pass", "fail"}


def test_a_wrong_custom_gradient_fails_in_both_modes(kernels):
    outcome = kernels["wrong_sign"].only("backward")
    assert [result["check"] for result in outcome.results] == ["gradient", "gradient"]


@pytest.mark.parametrize("name", ["in_pallas", "on_the_host"])
def test_an_op_without_a_derivative_is_judged_forward_only(kernels, name):
    assert {(r["direction"], r["status"]) for r in kernels[name].results} == {
        ("forward", "pass"),
        ("backward", "skip"),
    }


def test_attrs_are_constants_and_an_integer_output_takes_no_gradient(kernels):
    assert kernels["sort"].statuses == {"pass"}
    assert kernels["sort"].only("jit", "descending=true").directions == {"forward", "backward"}


def test_a_sampler_gets_a_key_made_from_the_seed_and_offset(kernels):
    assert kernels["sampler"].statuses == {"pass"}


def test_tracing_does_not_count_against_the_deadline(kernels):
    assert kernels["slow"].statuses == {"pass"}
