"""What NVRTC makes of CUDA C++, with CUB, cooperative groups and libcu++."""

import re
import struct
from functools import cache
from pathlib import Path

import ml_dtypes  # noqa: F401 - It gives NumPy the name bfloat16.
import numpy as np
import pytest
from scipy import special

from tests.workers.ptx.launching import aligned, launch
from tests.workers.ptx.nvrtc import compile_to_ptx
from workers.ptx import Fault, Module, Unsupported

pytestmark = pytest.mark.extras
FOLDER = Path(__file__).parent
THREADS, BLOCKS = 128, 8


@cache
def module(name):
    return Module(compile_to_ptx((FOLDER / name).read_text(), name))


def kernels(name, prefix=""):
    return re.findall(rf"^KERNEL\(({prefix}\w+)\)", (FOLDER / name).read_text(), re.MULTILINE)


def arrays(seed, blocks=BLOCKS):
    x = aligned(np.random.default_rng(seed).integers(0, 256, blocks * THREADS), np.int32)
    return x, aligned(np.zeros(x.size + 1, np.int32)), aligned(np.zeros(x.size + 1, np.int32))


@pytest.mark.parametrize("name", kernels("right.cu", "sum_"))
def test_right_sums_raise_no_alarm(name):
    for seed in range(4):
        x, y, scratch = arrays(seed)
        options = {"seed": seed, "cooperative": name == "sum_grid_sync"}
        launch(module("right.cu"), name, BLOCKS, THREADS, x, y, scratch, **options)
        assert y[0] == x.sum()


@pytest.mark.parametrize("name", kernels("right.cu", "scan_"))
@pytest.mark.parametrize("blocks", [BLOCKS, 2000])
def test_blocks_that_wait_for_others_yield_to_them(name, blocks):
    x, y, scratch = arrays(1, blocks)
    if "look_back" in name:
        launch(module("right.cu"), "prepare_look_back", blocks, THREADS, x, y, scratch)
    launch(module("right.cu"), name, blocks, THREADS, x, y, scratch, seed=1)
    np.testing.assert_array_equal(y[:-1], np.cumsum(x))


@pytest.mark.parametrize("name", kernels("right.cu", "sort_"))
def test_right_sorts_raise_no_alarm(name):
    x, y, scratch = arrays(2)
    launch(module("right.cu"), name, BLOCKS, THREADS, x, y, scratch)
    np.testing.assert_array_equal(y[:-1], np.sort(x.reshape(-1, THREADS)).ravel())


@pytest.mark.parametrize("name", kernels("wrong.cu"))
def test_each_fault_is_found_in_any_order_and_its_lines_are_named(name):
    before, _, rest = (FOLDER / "wrong.cu").read_text().partition(f"KERNEL({name})")
    lines = enumerate(rest.partition("\nKERNEL")[0].splitlines(), before.count("\n") + 1)
    marked = {number for number, line in lines if line.endswith("// here")}
    for seed in range(1 if name.startswith("endless") else 6):
        with pytest.raises(Fault) as caught:
            launch(module("wrong.cu"), name, BLOCKS, THREADS, *arrays(seed), seed=seed)
        assert caught.value.cause == name.partition("__")[0], caught.value
        named = set(map(int, re.findall(r"wrong\.cu:(\d+)", caught.value.message)))
        assert named == marked, caught.value


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("global_race__no_fence", ["__threadfence()"]),
        ("shared_race__lockstep", ["__syncwarp()", "__syncthreads()"]),
        ("global_race__plain_sum", []),
    ],
)
def test_a_race_that_looks_ordered_says_what_is_missing(name, advice):
    with pytest.raises(Fault) as caught:
        launch(module("wrong.cu"), name, BLOCKS, THREADS, *arrays(0))
    assert re.findall(r"__\w+\(\)", caught.value.message) == advice


def test_recursion_function_pointers_and_virtual_calls():
    y = aligned(np.zeros((32, 4), np.int32))
    launch(module("language.cu"), "calls", 1, 32, struct.pack("d3h2x", 0, 5, 6, 7), y)
    fibonacci = [0, 1, 1, 2, 3, 5, 8, 13, 21, 34]
    assert y.tolist() == [
        [
            fibonacci[t % 10],
            5 + max(t % 10 - 1, 0) + 5 + t % 3,
            (t * t if t % 2 else 2 * t) + 100 * (1 + t // 16),
            3 if t % 3 else 4,
        ]
        for t in range(32)
    ]


def test_printf(capsys):
    launch(module("language.cu"), "prints", 1, 2)
    assert capsys.readouterr().out == "-1  2.50 text 1099511627776 q 0xff   7 -2%\n" * 2


def test_the_device_heap_is_named_as_missing():
    with pytest.raises(Unsupported, match=r"a call of `malloc` \(language.cu:\d+\)"):
        module("language.cu").prepare("heap")


def test_the_maths_library_is_as_accurate_as_it_promises():
    functions = [np.exp, np.log, np.sin, np.tan, special.erf, np.tanh, special.gammaln, np.cbrt]
    functions += [np.arcsinh, np.expm1]
    x = aligned(np.geomspace(1e-6, 3e12, 256).astype(np.float32), np.float64)
    doubles, floats = (aligned(np.zeros((len(functions), 256), t)) for t in ("f8", "f4"))
    launch(module("language.cu"), "maths", 1, 256, x, doubles, floats)
    with np.errstate(over="ignore"):
        expected = np.array([function(x) for function in functions])
        np.testing.assert_allclose(doubles, expected, rtol=16 * 2.0**-52)
        np.testing.assert_allclose(floats, expected.astype(np.float32), rtol=6 * 2.0**-23)


def test_wmma_in_every_shape_type_and_layout():
    names = [name for name in module("language.cu").kernels if name.startswith("wmma_")]
    assert len(names) == 28
    for name in names:
        _, factor, total, *shape, layout = name.split("_")
        m, n, k = map(int, shape)
        a, b, c = np.random.default_rng(0).integers(-4, 5, (3, 48, 48))
        expected = c.copy()
        expected[:m, :n] += a[:m, :k] @ b[:k, :n]
        turn = np.transpose if layout == "col" else np.asarray
        result = aligned(turn(c), total)
        factors = (aligned(turn(each), factor) for each in (a, b))
        launch(module("language.cu"), name, 1, 32, *factors, result)
        np.testing.assert_array_equal(turn(result), expected, name)
