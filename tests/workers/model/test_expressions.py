"""Properties of the expressions in a suite."""

from hypothesis import given, settings
from hypothesis import strategies as st

from workers.model.expressions import ExpressionError, parse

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


@settings(max_examples=300)
@given(st.lists(st.sampled_from(TOKENS), max_size=7).map(" ".join) | st.text(max_size=8))
def test_any_text_is_a_value_or_an_expression_error(text):
    try:
        value = parse(text)({"m": 3})
    except ExpressionError as error:
        assert str(error)
    else:
        assert isinstance(value, int | float | str | tuple | None)
