"""Seeded property tests of suite parsing, expressions and ids."""

import json
import re
import shlex
import tomllib

from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from orchestrator.errors import UsageError
from orchestrator.suite import load_suites
from orchestrator.suite.format import KernelTable
from orchestrator.suite.lines import key_lines
from workers.cases.matrix import Matrix
from workers.model.case import Case, Shape, case_label, shell_safe
from workers.model.expressions import ExpressionError, parse

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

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


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
    return str(value)


def loads_or_is_refused(folder, data):
    (folder / "s.toml").write_bytes(data)
    try:
        return load_suites(["s.toml"])
    except UsageError as error:
        assert "s.toml" in str(error)
        return []


@settings(seeded, max_examples=400)
@given(
    st.sampled_from(["softmax", "sum", "matmul", "rms_norm", "add", "poisson", "cvm"]),
    st.sampled_from(["k.c", "k.cu", "k.py"]),
    st.dictionaries(st.sampled_from(KernelTable.__struct_fields__), values, min_size=1, max_size=2),
)
def test_any_value_of_any_key_loads_or_is_refused(folder, op, source, keys):
    table = {"op": op, "source": source} | keys
    text = "[[kernel]]\n" + "".join(f"{key} = {toml(value)}\n" for key, value in table.items())
    for kernel in loads_or_is_refused(folder, text.encode()):
        matrix = Matrix(kernel, kernel.variants[0], "quick")
        assert matrix.id(matrix[0])


@settings(seeded, max_examples=150)
@given(st.integers(0, 120), st.integers(0, 5), st.binary(max_size=3))
def test_a_damaged_file_loads_or_is_refused(folder, start, length, inserted):
    suite = b"""[defaults]
dtypes = ["f16"]
[[kernel]]
op = "sum"
source = 'k.c'
shapes = [[2, 3], "4x5"]
attrs = { axis = 0 }
"""
    loads_or_is_refused(folder, suite[:start] + inserted + suite[start + length :])


@seeded
@given(st.lists(values, min_size=1, max_size=4), st.sampled_from(["", " # [a] = '\"", "\n"]))
def test_lines_are_found_whatever_the_values_hold(items, comment):
    text = "[[kernel]]\n[[kernel]]\nkey = [\n"
    expected = {}
    for index, item in enumerate(items):
        expected["kernel", 1, "key", index] = text.count("\n") + 1
        text += f"{toml(item)},{comment}\n"
    text += ']\nlast = """\n[a]\n"""'
    assert len(tomllib.loads(text)["kernel"][1]["key"]) == len(items)
    assert expected.items() <= key_lines(text).items()


OPERATORS = ["+", "-", "*", "//", "%", "&", "|", "<", "<=", "==", "!=", "and", "or"]
arithmetic = st.recursive(
    st.sampled_from(["m", "k"]) | st.integers(0, 99).map(str),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(OPERATORS), inner)
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner)
        | st.builds("({} if {} else -{})".format, inner, inner, inner)
    ),
    max_leaves=8,
)


@seeded
@given(arithmetic, st.integers(0, 2**40), st.integers(-50, 50))
def test_expressions_mean_what_they_do_in_python(text, m, k):
    names = {"m": m, "k": k}
    try:
        expected = eval(text, dict(names))
    except ZeroDivisionError:
        expected = ExpressionError
    try:
        assert parse(text)(names) == expected
    except ExpressionError:
        assert expected is ExpressionError


TOKENS = [*OPERATORS, *"()[].,:'", "m", "9", "1e999", "**", "<<", "int8", "cdiv", "in", "lambda"]


@settings(seeded, max_examples=300)
@given(st.lists(st.sampled_from(TOKENS), max_size=7).map(" ".join) | st.text(max_size=8))
def test_any_text_is_a_value_or_an_expression_error(text):
    try:
        value = parse(text)({"m": 3})
    except ExpressionError as error:
        assert str(error)
    else:
        assert isinstance(value, int | float | str | tuple | None)


cases = st.builds(
    Case,
    shape=st.builds(Shape, st.lists(st.integers(0, 11), max_size=3).map(tuple)),
    attrs=st.fixed_dictionaries({"eps": st.sampled_from([1e-5, 0.5, -1.0]), "kind": words}),
    inputs=st.sampled_from(["normal", "special", {"x": "normal(1, 2)"}, {"x": "normal(12, 0)"}]),
    layout=st.sampled_from(["contiguous", "offset"]),
    direction=st.sampled_from(["forward", "backward"]),
    draw=st.integers(0, 2),
)


@seeded
@given(cases, cases, st.sampled_from(["shape", "attrs", "inputs", "layout", "direction", "draw"]))
def test_cases_that_differ_in_one_axis_have_different_ids_that_need_no_quoting(a, b, axis):
    b = Case(**{key: getattr(b if key == axis else a, key) for key in Case.__struct_fields__})
    assume(a != b)
    first, second = (case_label(case, {"eps": 1e-5, "kind": "x"}) for case in (a, b))
    assert first != second
    assert shlex.quote(first) == first


@seeded
@given(cases)
def test_a_new_attr_at_its_default_renames_nothing(case):
    extended = Case(case.shape, case.attrs | {"new": 1}, case.inputs, case.layout)
    original = Case(case.shape, case.attrs, case.inputs, case.layout)
    assert case_label(extended, {"new": 1}) == case_label(original, {})


@seeded
@given(st.text(min_size=1), st.text(min_size=1))
def test_any_kernel_name_makes_a_distinct_word_that_is_no_flag(first, second):
    assert re.fullmatch(r"[\w.,+][\w.,+=-]*", shell_safe(first), re.ASCII)
    assert (shell_safe(first) == shell_safe(second)) == (first == second)


@settings(seeded, max_examples=25)
@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=3), min_size=2, max_size=4))
def test_ids_are_unique_and_a_new_shape_renames_nothing(kernel, shapes):
    def ids(shapes):
        loaded = kernel(f"shapes = {shapes}", op="sum")
        matrix = Matrix(loaded, loaded.variants[0], "standard")
        return [matrix.id(case) for case in matrix]

    after = ids(shapes)
    assert len(set(after)) == len(after)
    assert set(ids(shapes[1:])) <= set(after)
