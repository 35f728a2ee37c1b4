"""Seeded property tests of suite parsing."""

import tomllib

from hypothesis import example, given, settings
from hypothesis import strategies as st

from orchestrator.errors import UsageError
from orchestrator.suite import load_suites
from orchestrator.suite.format import KernelTable
from orchestrator.suite.mistakes import key_lines
from tests.suite_files import toml_table, toml_value
from workers.cases.matrix import Matrix

WORDS = [
    *("x", "y", "dx", "dy", "a", "m", "k", "eps", "axis", "k.c", "k.py", "k.py:softmax", "s.toml"),
    *("f16", "int8", "normal", "normal(0, 1)", "offset", "backward", "cuda", "2x3", "1..3", "m*k"),
    *("entry", "args", "shape", "when", "reason", "inputs", "expect", "start", "values", "rtol"),
    *("", " ", ".", "..", "*", "~", ":", "-I", "a:b", "x.stride(0)", "'", "\0", "\n"),
]
words = st.sampled_from(WORDS) | st.text(max_size=4)
values = st.recursive(
    words | st.integers(-1, 5) | st.integers() | st.floats() | st.booleans() | st.dates(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)


def loads_or_is_refused(folder, data):
    (folder / "s.toml").write_bytes(data)
    try:
        return load_suites(["s.toml"])
    except UsageError as error:
        assert "s.toml" in str(error)
        return []


@settings(max_examples=400)
@given(
    st.sampled_from(["softmax", "sum", "matmul", "rms_norm", "add", "poisson", "cvm"]),
    st.sampled_from(["k.c", "k.cu", "k.py"]),
    st.dictionaries(st.sampled_from(KernelTable.__struct_fields__), values, min_size=1, max_size=2),
)
@example("softmax", "k.c", {"seeds": 2})
def test_any_value_of_any_key_loads_or_is_refused(folder, op, source, keys):
    table = {"op": op, "source": source} | keys
    text = toml_table("[[kernel]]", table)
    kernels = loads_or_is_refused(folder, text.encode())
    assert kernels or toml_value(keys) != toml_value({"seeds": 2})
    for kernel in kernels:
        matrix = Matrix(kernel, kernel.variants[0], "quick")
        assert matrix.id(matrix[0])


@settings(max_examples=150)
@given(st.integers(0, 120), st.integers(0, 5), st.binary(max_size=3))
@example(0, 0, b"")
def test_a_damaged_file_loads_or_is_refused(folder, start, length, inserted):
    suite = b"""[defaults]
dtypes = ["f16"]
[[kernel]]
op = "sum"
source = 'k.c'
shapes = [[2, 3], "4x5"]
attrs = { axis = 0 }
"""
    damaged = suite[:start] + inserted + suite[start + length :]
    assert loads_or_is_refused(folder, damaged) or damaged != suite


@given(st.lists(values, min_size=1, max_size=4), st.sampled_from(["", " # [a] = '\"", "\n"]))
def test_lines_are_found_whatever_the_values_hold(items, comment):
    text = "[[kernel]]\n[[kernel]]\nkey = [\n"
    expected = {}
    for index, item in enumerate(items):
        expected["kernel", 1, "key", index] = text.count("\n") + 1
        text += f"{toml_value(item)},{comment}\n"
    text += ']\nlast = """\n[a]\n"""'
    assert len(tomllib.loads(text)["kernel"][1]["key"]) == len(items)
    assert expected.items() <= key_lines(text).items()


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=3), min_size=2, max_size=4))
def test_ids_are_unique_and_a_new_shape_renames_nothing(kernel, shapes):
    def ids(shapes):
        loaded = kernel(f"shapes = {shapes}", op="sum")
        matrix = Matrix(loaded, loaded.variants[0], "standard")
        return [matrix.id(case) for case in matrix]

    after = ids(shapes)
    assert len(set(after)) == len(after) > 0
    assert set(ids(shapes[1:])) <= set(after)
