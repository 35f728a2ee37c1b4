"""A name or value that can never match is a mistake. One that other kernels may match is not."""

import pytest

C = '[[kernel]]\nop = "softmax"\nsource = "k.c"\n'
GOLDEN = "goldens = { inputs.x = [[1]], expect.y = [[1]] }"
OWN_OP = """
    import orchestrator

    @orchestrator.op("x -> y")
    def shift(x, side="left"):
        return x
"""


def keys_with(condition):
    rule = f'{{ when = "{condition}", reason = "r" }}'
    elements = f'xfail = {{ elements = "{condition}", reason = "r" }}'
    return [f'where = "{condition}"', f"skip = {rule}", f"xfail = {rule}", elements]


@pytest.mark.parametrize(
    ("condition", "advice"),
    [
        ("inputs in ('normal', 'wdie')", "did you mean `wide`?"),
        ("'wdie' != inputs", "did you mean `wide`?"),
        ("inputs not in ('wdie')", "did you mean `wide`?"),
        ("backend == 'C'", "did you mean `c`?"),
        ("mode != 'eagr'", "did you mean `eager`?"),
        ("'forward' == direction != 'bakward'", "did you mean `backward`?"),
        ("(layout, k) == ('ofset', 1)", "did you mean `offset`?"),
        ("'cdua' == device_kind", "did you mean `cuda`?"),
        ("dtype != 'x=flaot16,y=float32'", "did you mean `float16`?"),
        ("dtype == 32", "did you mean 'float32'?"),
        ("dtype not in ('float16', 32)", "is a string"),
        ("k == '8'", "without quotes"),
        ("'8' in shape", "never equals"),
        ("shape != 8", "is a list"),
        ("x != 0", "a whole tensor"),
        ("dtype == 'float16' or 'float32'", "is always true"),
        ("k > 99 and dtype > 3", "cannot be evaluated"),
        ("k % 0 == 0", "cannot be evaluated"),
        ("m // (k - k) > 1", "cannot be evaluated"),
    ],
)
def test_in_any_condition_even_of_the_defaults(refusal, condition, advice):
    for line in keys_with(condition):
        assert advice in refusal(f"{C}{line}")
        assert advice in refusal(f"[defaults]\n{line}\n{C}")


NEVER = [
    "dtype == 'float16' and k > 1",
    "direction == 'backward'",
    "backend == 'torch'",
    "mode == 'jit'",
    "'61' in dtype",
    "not (layout != 'offset' or layout != 'stepped')",
]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        *((line, "holds for no case") for each in NEVER for line in keys_with(each)),
        ('where = "k < 0"', "no case meets `k < 0`"),
        ('where = ["k > 9", "k < 5"]', "no case meets"),
        ('where = ["m > 0", "k % 8 == 0"]\nshapes = [[3, 4]]', "meets `k % 8 == 0`;"),
        ("where = \"inputs == 'wide'\"\ninputs = 'normal'", "`inputs` is 'normal'"),
        ("xfail = { elements = \"tensor == 'dx'\", reason = 'r' }", "`tensor` is 'y'"),
        ('xfail = { check = "gradient", reason = "r" }', "no backward cases"),
        (f'{GOLDEN}\nbackward = "f"\ndirections = "backward"', "would never run"),
        ('layouts = "transposed"', "strides in `args`"),
        ('requires = "sm_80"', "a feature of cuda devices"),
        ("restrictions = \"P != 'rwo'\"\ntune.P = ['row', 'column']", "did you mean `row`?"),
    ],
)
def test_in_a_kernels_own_keys_only(load, refusal, line, advice):
    assert advice in refusal(f"{C}{line}")
    assert load(f"[defaults]\n{line}\n{C}")


@pytest.mark.parametrize(
    ("source", "wrong", "meant", "absent"),
    [
        ("k.c", "avx521f", "avx512f", ["sve2", "amx-bf16", "avx512vnni", "aarch64"]),
        ("k.cu", "sm80", "sm_80", ["cuda", "sm_90a", "sm_130"]),
        ("k.cl", "cl_khr_fp46", "cl_khr_fp", ["cl_khr_fp16", "cl_acme_tiles", "cl_khr_subgroups"]),
    ],
)
def test_a_feature_must_exist_but_not_here(kernel, refusal, source, wrong, meant, absent):
    suite = f'[defaults]\nrequires = "{wrong}"\n{C.replace("k.c", source)}'
    assert f"did you mean `{meant}" in refusal(suite)
    assert kernel(f"requires = {absent}", source=source).requires == tuple(absent)


def test_a_string_attr_is_one_of_its_values(refusal):
    suite = C.replace("softmax", "own.py:shift") + "where = \"side != 'lfet'\""
    assert "did you mean `left`?" in refusal(suite, {"own.py": OWN_OP})


def test_a_mode_takes_the_back_ends_own_word(kernel):
    keys = "backend = 'jax'\nmodes = ['eager', 'jit']\nwhere = \"'compiled' != mode\""
    assert kernel(keys, source="k.py").where == ("'jit' != mode",)


@pytest.mark.parametrize(
    "condition",
    ["dtype != 'float16'", "'32' in dtype", "m % (k - 12) == 0", "k == 1000003", "8 in shape"],
)
def test_a_condition_that_can_hold_loads(kernel, condition):
    assert kernel(f'where = "{condition}"').where == (condition,)
