"""The built-in formats against outside sources: gguf, ml_dtypes, and OCP's MX specification."""

import ml_dtypes
import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from scipy.special import ndtri

from workers.formats.built_in import DECLARATIONS, NORMAL_FLOATS, built_in
from workers.formats.elements import FLOAT_BITS, element, numpy_dtype
from workers.formats.packing import stored_shape
from workers.formats.tensor import Quantised, quantise

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
GGML = {name: name.upper() for name in ("q4_0", "q4_1", "q8_0", "q4_k", "q6_k")}
GGML["ggml_mxfp4"] = "MXFP4"


def random_bits(format, shape):
    rng, tensors = np.random.default_rng(0), {}
    for part in format.parts:
        dtype, sizes = numpy_dtype(part.dtype), stored_shape(format, part, shape)
        octets = rng.integers(0, 256, np.prod(sizes) * dtype.itemsize, np.uint8)
        tensors[f"w{part.suffix}"] = octets.view(dtype).reshape(sizes)
    return tensors


def values_of(name, shape, **tensors):
    return Quantised.unpacked(built_in(name), "w", tensors, shape).values


@pytest.mark.parametrize("name", GGML)
def test_any_bytes_mean_what_gguf_makes_of_them(name):
    (stored,) = random_bits(built_in(name), (16, 512)).values()
    ours = values_of(name, (16, 512), w=stored)
    theirs = quants.dequantize(stored, GGMLQuantizationType[GGML[name]])
    finite = np.abs(ours) < 1e38
    assert finite.mean() > 0.9
    size = Quantised.unpacked(built_in(name), "w", {"w": stored}, (16, 512)).magnitudes
    assert (np.abs(ours - theirs) <= size * 2**-22)[finite].all()


@pytest.mark.parametrize("name", ["q4_0", "q8_0", "ggml_mxfp4"])
def test_the_rules_give_the_bytes_of_gguf(name):
    """Its ends are powers of two, so that rounding the scale changes no code."""
    x = np.random.default_rng(0).uniform(-3.9, 3.9, (8, 64)).astype(np.float32)
    x[:, ::32] = 127 / 32 if name == "q8_0" else -4
    theirs = quants.quantize(x, GGMLQuantizationType[GGML[name]])
    assert (quantise(built_in(name), x, {}).values == values_of(name, x.shape, w=theirs)).all()


def test_a_q8_k_block_has_the_size_that_gguf_gives_it():
    format = built_in("q8_k")
    assert (format.struct, format.parts[0].words) == GGML_QUANT_SIZES[GGMLQuantizationType.Q8_K]


@pytest.mark.parametrize(
    ("name", "largest", "smallest"),
    [
        ("float4_e2m1fn", 6, 0.5),
        ("float6_e2m3fn", 7.5, 0.125),
        ("float6_e3m2fn", 28, 0.0625),
        ("float8_e4m3fn", 448, 2**-9),
        ("float8_e5m2", 57344, 2**-16),
    ],
)
def test_small_floats_have_the_range_of_ocp_and_round_as_ml_dtypes(name, largest, smallest):
    kind = element(name)
    assert (kind.highest, kind.neighbours(np.array([1e-30]))[1][0]) == (largest, smallest)
    grid = np.unique(np.nan_to_num(kind.decode(np.arange(2**kind.bits)), posinf=0, neginf=0))
    x = np.concatenate([grid, *(grid[:-1] + np.diff(grid) * share for share in (0.4, 0.5, 0.6))])
    assert (kind.nearest(x) == x.astype(getattr(ml_dtypes, name)).astype(np.float64)).all()


@pytest.mark.parametrize("name", sorted(FLOAT_BITS.keys() - {"float32"}))
def test_a_narrow_floats_neighbours_are_the_next_values_that_it_holds(name):
    kind = element(name)
    values = kind.decode(np.arange(2**kind.bits))
    grid = np.unique(values[np.isfinite(values)])
    for x in (np.nextafter(grid[:-1], np.inf), np.nextafter(grid[1:], -np.inf)):
        assert np.array_equal(kind.neighbours(x), (grid[:-1], grid[1:]))
    assert np.array_equal(kind.neighbours(grid), (grid, grid))
    assert np.array_equal(kind.neighbours(np.array([-np.inf, np.inf])), [grid[[0, -1]]] * 2)


def test_mx_scales_are_the_powers_of_two_of_ocp():
    scales = np.array([[0, 127, 254, 255]], np.uint8)
    ones = np.full((1, 64), 0x22, np.uint8)
    values = values_of("mxfp4", (1, 128), w=ones, w_scale=scales)[0, ::32]
    np.testing.assert_array_equal(values, [2.0**-127, 1, 2.0**127, np.nan])
    for name, top in {
        "mxfp4": 2,
        "mxfp6_e2m3": 2,
        "mxfp6_e3m2": 4,
        "mxfp8": 8,
        "mxfp8_e5m2": 15,
    }.items():
        x = np.repeat([8.0, 15.9], 32)
        assert (quantise(built_in(name), x, {}).fields["scale"] == 2.0 ** (3 - top)).all()


def test_nibbles_are_packed_either_way():
    byte = np.array([0x9A], np.uint8)
    names = ("uint4", "uint4_high_first", "int4", "int4_high_first", "float4_e2m1")
    found = [values_of(name, (2,), w=byte).tolist() for name in names]
    assert found == [[10, 9], [9, 10], [-6, -7], [-7, -6], [-1, -0.5]]


@pytest.mark.parametrize("name", ["gptq_g128", "awq_g128"])
def test_checkpoint_layouts_are_transposed_words_of_eight(name):
    n, k = 16, 256
    stored = random_bits(built_in(name), (n, k))

    def nibbles(words):
        split = (words[..., None] >> 4 * np.arange(8) & 15).astype(float)
        return split[..., np.argsort([0, 2, 4, 6, 1, 3, 5, 7])] if "awq" in name else split

    codes, zeros = nibbles(stored["w"]), nibbles(stored["w_zero"]).reshape(k // 128, n)
    if "gptq" in name:
        codes, zeros = codes.swapaxes(1, 2), zeros + 1
    scales = stored["w_scale"].astype(float).repeat(128, 0)
    expected = (codes.reshape(k, n) - zeros.repeat(128, 0)) * scales
    np.testing.assert_array_equal(values_of(name, (n, k), **stored), expected.T)


def test_nf4_holds_the_quantiles_of_qlora():
    ends = np.concatenate(
        [-ndtri(np.linspace(0.9677083, 0.5, 8)), ndtri(np.linspace(0.5, 0.9677083, 9))[1:]]
    )
    np.testing.assert_allclose(NORMAL_FLOATS, ends / ends[-1], atol=3e-7)


@pytest.mark.parametrize("name", DECLARATIONS)
def test_packing_undoes_unpacking(name):
    format, shape = built_in(name), (2, 136, 256)
    tensor = Quantised.unpacked(format, "w", random_bits(format, shape), shape)
    again = Quantised.unpacked(format, "w", tensor.packed("w"), shape)
    for field, values in tensor.fields.items():
        np.testing.assert_array_equal(again.fields[field], values)
