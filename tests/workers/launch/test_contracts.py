"""What a kernel declares about its memory and its arguments, and what happens if it does not."""

import numpy as np
import pytest

import orchestrator


def relu(body, parameters="const float *x, float *y, int64_t n"):
    return f"#define RELU (x[i] < 0 ? 0 : x[i])\nvoid relu({parameters}) {{ {body} }}"


def test_an_in_place_kernel_must_say_so(causes):
    source = relu("for (int i = 0; i < n; i++) x[i] = RELU;", "float *x, int n")
    assert not causes(source, "relu", args=["x", "int32(n)"], inplace={"y": "x"})
    both = relu(
        "for (int i = 0; i < n; i++) y[i] = x[i] = RELU;",
        "float *x, float *y, int64_t n",
    )
    assert causes(both, "relu") == {("memory", "input_changed")}
    assert not causes(both, "relu", clobbers=["x"])


def test_an_output_that_is_added_to_must_be_declared_and_then_must_be_added_to(causes):
    loop = "for (int i = 0; i < n; i++) y[i] OPERATOR RELU;"
    adds, assigns = (relu(loop.replace("OPERATOR", operator)) for operator in ("+=", "="))
    assert ("memory", "reads_output") in causes(adds, "relu")
    assert not causes(adds, "relu", accumulates=["y"])
    assert causes(assigns, "relu", accumulates=["y"]) == {("memory", "overwrites")}


def test_an_element_that_is_never_written_fails_even_where_nan_is_expected(causes):
    source = relu("for (int i = 0; i < n; i++) if (x[i] == x[i]) y[i] = RELU;")
    assert causes(source, "relu") == {("memory", "unwritten")}


def test_a_minimum_that_starts_from_the_old_output_is_found(causes):
    source = """
        void amin(const float *x, float *y, int64_t m, int64_t k, int64_t n) {
            for (int i = 0; i < m * k; i++) y[i / k] = fminf(y[i / k], x[i]);
        }
    """
    assert causes(source, "amin", shapes=[[9]], inputs="normal") == {("memory", "reads_output")}


def test_a_write_before_the_start_is_found(runner_for):
    source = relu("for (int i = 0; i < n; i++) y[i] = RELU; y[-2] = 0;")
    runner = runner_for(source, "relu", shapes=[[5]])
    message = runner.run(runner.matrix[0]).failure.message
    assert message == "the kernel wrote up to 2 elements before the start of y"


@pytest.mark.parametrize(("keys", "right"), [({}, False), ({"overread": 4}, True)])
def test_reading_past_the_end_must_be_declared(tmp_path, keys, right):
    loop = "for (int i = 0; i < n; i++) (void)((volatile float *)x)[i + 1], y[i] = RELU;"
    (tmp_path / "k.c").write_text("#include <stdint.h>\n" + relu(loop))
    try:
        orchestrator.check(tmp_path / "k.c", "relu", shapes=[[7]], inputs="normal", **keys)
    except orchestrator.CheckFailed as failed:
        assert not right and {result.check for result in failed.results} == {"memory"}
    else:
        assert right


def test_tensors_are_misaligned_unless_the_kernel_asks_otherwise(causes):
    loop = "for (int i = 0; i < n; i++) y[i] = ((uintptr_t)x | (uintptr_t)y) % 32 ? 9 : RELU;"
    assert causes(relu(loop), "relu") == {("value", "mismatch")}
    assert not causes(relu(loop), "relu", align=32)


TRANSPOSE = """
    void transpose(const float *x, float *y, int64_t m, int64_t n,
                   int64_t x0, int64_t x1, int64_t y0, int64_t y1) {
        for (int64_t i = 0; i < m; i++)
            for (int64_t j = 0; j < n; j++) y[j * y0 + i * Y1] = x[i * x0 + j * X1];
    }
"""
STRIDES = [
    "x",
    "y",
    "x.shape(0)",
    "x.shape(1)",
    *(f"{t}.stride({i})" for t in "xy" for i in (0, 1)),
]


def test_a_kernel_that_takes_strides_gets_every_layout(runner_for):
    runner = runner_for(TRANSPOSE, "transpose", args=STRIDES, defines={"X1": "x1", "Y1": "y1"})
    results = {(case.layout, runner.run(case).status) for case in runner.matrix}
    layouts = ("contiguous", "offset", "transposed", "stepped", "reversed", "broadcast")
    assert results == {(layout, "pass") for layout in layouts}


@pytest.mark.parametrize("defines", [{"X1": 1, "Y1": "y1"}, {"X1": "x1", "Y1": 1}])
def test_a_stride_that_is_ignored_is_found(runner_for, defines):
    runner = runner_for(
        TRANSPOSE, "transpose", args=STRIDES, defines=defines, layouts="stepped", shapes=[[3, 4]]
    )
    assert runner.run(runner.matrix[0]).status == "fail"


def test_a_layout_that_a_kernel_cannot_be_told_about_is_a_skip(runner_for):
    runner = runner_for(relu(""), "relu", layouts=["stepped", "offset"], shapes=[[4]])
    result = runner.run(runner.matrix[0])
    assert (result.status, result.reason) == ("skip", "the stepped layout needs strides in `args`")


def test_native_broadcasting_goes_through_strides(runner_for):
    source = """
        void add(const float *a, const float *b, float *y, int64_t rows, int64_t columns,
                 int64_t a0, int64_t a1, int64_t b0, int64_t b1) {
            for (int64_t i = 0; i < rows; i++)
                for (int64_t j = 0; j < columns; j++)
                    *y++ = a[i * a0 + j * a1] + b[i * b0 + j * b1];
        }
    """
    strides = [f"{name}.stride({axis})" for name in "ab" for axis in (0, 1)]
    runner = runner_for(source, "add", args=["a", "b", "y", "y.shape(0)", "y.shape(1)", *strides])
    assert any(case.shape.operands for case in runner.matrix)
    assert {runner.run(case).status for case in runner.matrix} == {"pass"}


def test_a_value_that_does_not_fit_its_cast_is_a_skip(runner_for):
    runner = runner_for(relu(""), "relu", args=["x", "y", "int8(n)"], shapes=[[200]])
    result = runner.run(runner.matrix[0])
    assert result.status == "skip" and "200 does not fit int8" in result.reason


def test_the_backward_launch_gets_the_forward_outputs_and_buffers(causes):
    source = """
        void relu(const float *x, float *y, char *kept, int64_t n) {
            for (int i = 0; i < n; i++) y[i] = x[i] < 0 ? 0 : x[i], kept[i] = x[i] > 0;
        }
        void back(const char *kept, const float *y, const float *dy, float *dx, int64_t n) {
            for (int i = 0; i < n; i++) dx[i] = kept[i] == KEPT && y[i] > 0 ? dy[i] : 0;
        }
    """
    keys = {
        "args": ["x", "y", "kept", "n"],
        "backward": {"entry": "back", "args": ["kept", "y", "dy", "dx", "n"]},
        "buffers": {"kept": {"shape": ["n"], "dtype": "uint8"}},
    }
    assert not causes(source, "relu", defines={"KEPT": 1}, **keys)
    assert causes(source, "relu", defines={"KEPT": 0}, **keys) == {("gradient", "mismatch")}


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: np.maximum(x, 0).astype(np.float64), ("value", "dtype")),
        (lambda x: np.maximum(x, 0)[None], ("value", "shape")),
        (lambda x: np.maximum(x, 0, out=x), ("memory", "input_changed")),
        (lambda x: None, ("launch", "returned")),
        (lambda x: x.nothing, ("launch", "AttributeError")),
    ],
)
def test_an_array_function_is_held_to_the_signature(causes, function, cause):
    assert causes(function, "relu", shapes=[[40]], inputs="normal") == {cause}


def test_an_array_that_is_left_empty_does_not_hold_the_reference(causes):
    found = causes(lambda x: np.empty_like(x), "relu", shapes=[[4000]], inputs="normal")
    assert found in ({("value", "mismatch")}, {("memory", "unwritten")})  # As the heap has it.


DOT = """
    DTYPE dot(const DTYPE *a, const DTYPE *b, int64_t n) {
        DTYPE total = 0;
        for (int64_t i = FIRST; i < n; i++) total += a[i] * b[i];
        return total;
    }
"""


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_returned_value_is_judged_as_the_output(causes, dtype):
    keys = {"returns": "y", "dtypes": [dtype], "shapes": [[0], [5]]}
    assert not causes(DOT.replace("FIRST", "0"), "dot", **keys)
    assert causes(DOT.replace("FIRST", "1"), "dot", **keys) == {("value", "mismatch")}
