"""Properties of case ids."""

import re
import shlex

from hypothesis import assume, given
from hypothesis import strategies as st

from workers.model.case import Case, Shape, case_label, shell_safe

words = st.sampled_from(["x", "", " ", ".", "*", "~", "a:b", "2x3", "'", "\0", "\n"]) | st.text(
    max_size=4
)
cases = st.builds(
    Case,
    shape=st.builds(Shape, st.lists(st.integers(0, 11), max_size=3).map(tuple)),
    attrs=st.fixed_dictionaries({"eps": st.sampled_from([1e-5, 0.5, -1.0]), "kind": words}),
    inputs=st.sampled_from(["normal", "special", {"x": "normal(1, 2)"}, {"x": "normal(12, 0)"}]),
    layout=st.sampled_from(["contiguous", "offset"]),
    direction=st.sampled_from(["forward", "backward"]),
    draw=st.integers(0, 2),
)


@given(cases, cases, st.sampled_from(["shape", "attrs", "inputs", "layout", "direction", "draw"]))
def test_cases_that_differ_in_one_axis_have_different_ids_that_need_no_quoting(a, b, axis):
    b = Case(**{key: getattr(b if key == axis else a, key) for key in Case.__struct_fields__})
    assume(a != b)
    first, second = (case_label(case, {"eps": 1e-5, "kind": "x"}) for case in (a, b))
    assert first != second
    assert shlex.quote(first) == first


@given(cases)
def test_a_new_attr_at_its_default_renames_nothing(case):
    extended = Case(case.shape, case.attrs | {"new": 1}, case.inputs, case.layout)
    original = Case(case.shape, case.attrs, case.inputs, case.layout)
    assert case_label(extended, {"new": 1}) == case_label(original, {})


@given(st.text(min_size=1), st.text(min_size=1))
def test_any_kernel_name_makes_a_distinct_word_that_is_no_flag(first, second):
    assert re.fullmatch(r"[\w.,+][\w.,+=-]*", shell_safe(first), re.ASCII)
    assert (shell_safe(first) == shell_safe(second)) == (first == second)
