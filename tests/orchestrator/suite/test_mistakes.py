"""Each mistake gets one message, with its file, line and key."""

import pytest

from tests.support import orchestrate, write_files

C = '[[kernel]]\nop = "softmax"\nsource = "k.c"\n'
CUDA = '[[kernel]]\nop = "matmul"\nsource = "k.cu"\n'
ADD = '[[kernel]]\nop = "add"\nsource = "k.c"\n'
EXAMPLE = "example = { inputs = { x = [1, 2] } }"


def rule(*tables, **texts):
    keys = [*tables, *(f'{key} = "{text}"' for key, text in texts.items()), 'reason = "r"']
    return f"xfail = [{{ {', '.join(keys)} }}]"


ON_LINE_FOUR = [
    (C, 'dtype = "f32"', "dtype", "did you mean `dtypes`?"),
    (C, "rtol = 1e-3", "rtol", "did you mean `tolerance`?"),
    (C, 'include = ["x"]', "include", "belongs at the top"),
    (C, 'dtypes = ["flaot32"]', "dtypes", "did you mean `float32`?"),
    (C, 'dtypes = "f16, f32"', "dtypes", "write a list"),
    (C, 'dtypes = ["int32"]', "dtypes", "softmax takes float dtypes"),
    (C, 'dtypes = ["tf32"]', "dtypes", 'operands = "tf32"'),
    (C, 'dtypes = [{ z = "f16" }]', "dtypes", "softmax has no tensor `z`"),
    (C, 'backend = "cdua"', "backend", "did you mean `cuda`?"),
    (C, "shapes = []", "shapes", "leaves no cases"),
    (C, "shapes = [[3, -4]]", "shapes", "at least 0, not -4"),
    (C, 'shapes = ["3 by 4"]', "shapes", "is not a size"),
    (C, "shapes = [{ m = 3 }]", "shapes", "leaves out k"),
    (CUDA, "shapes = [[2, 3]]", "shapes", "a shape here is [m, k, n]"),
    (CUDA, "shapes = [{ a = [2, 3], b = [4, 5] }]", "shapes", "k is both 3 and 4"),
    (C, 'args = ["x", "yy", "m", "k"]', "args", "did you mean `y`?"),
    (C, 'args = ["x", "y", "m *"]', "args", "is not an expression"),
    (C, 'args = ["x", "y", "(int)m"]', "args", "write `int32(m)`"),
    (C, 'args = ["x", "y", "NULL"]', "args", "did you mean `null`?"),
    (C, 'args = ["x", "y", "x.stride(2)"]', "args", "the axes of `x` are 0 to 1"),
    (C, 'args = ["x", "y", "m.stride(0)"]', "args", "is not a tensor"),
    (C, 'args = ["x", "y", "cdiv(m)"]', "args", "takes two arguments"),
    (C, 'args = ["x", "y", "x + 1"]', "args", "needs numbers"),
    (C, """args = ["x", "y", "open('f').read()"]""", "args", "is not allowed"),
    (C, 'args = "x, y, m, k"', "args", "write a list"),
    (C, 'args = ["x", "m", "k"]', "args", 'inplace = { y = "x" }'),
    (C, 'returns = "y"', "returns", "may have more than one element"),
    (C, 'returns = "x"', "returns", "softmax has no output `x`"),
    (CUDA, 'returns = "y"', "returns", "has no use for it"),
    (C, 'grid = ["m"]', "grid", "has no use for it"),
    (CUDA, 'grid = ["m / 16"]', "grid", "divide with `//` or `cdiv`"),
    (CUDA, "grid = [1, 2, 3, 4]", "grid", "the limit is 3"),
    (CUDA, "block = 0", "block", "at least 1"),
    (C, 'where = "k % 8 == 0 && m > 1"', "where", "write `and`"),
    (C, 'where = "dtype == float16"', "where", "write 'float16' in quotes"),
    (C, "where = \"layout == 'transpose'\"", "where", "did you mean `transposed`?"),
    (C, 'xfail = [{ when = "k > 1" }]', "xfail", "`reason` is missing"),
    (C, 'xfail = [{ reason = "r", check = "valeu" }]', "xfail.check", "did you mean `value`?"),
    (C, 'xfail = [{ reason = "r", elements = "gott > 1" }]', "xfail.elements", "mean `got`?"),
    (C, 'xfail = [{ reason = "r", elements = "x > 1" }]', "xfail.elements", "a whole tensor"),
    (C, 'xfail = [{ reason = "r", elements = "y != 6" }]', "xfail.elements", "`got`"),
    (C, rule(elements="tensor == 'dz'"), "xfail.elements", "choose from y, dx"),
    (C, rule(elements="got > 1", check="memory"), "xfail.elements", "use `when`"),
    (C, rule(when="inputs == 'specail'"), "xfail.when", "did you mean `special`?"),
    (C, rule(EXAMPLE, when="k > 5"), "xfail.example", "`k > 5` does not hold"),
    (C, rule(EXAMPLE) + '\nwhere = "k % 4 == 0"', "xfail.example", "outside the kernel's `where`"),
    (
        ADD,
        rule("example = { inputs = { a = nan, b = 1 } }") + '\ndtypes = "int32"',
        "xfail.example",
        "int32 cannot",
    ),
    (C, 'xfail = [{ reason = "r", example = { shape = [3] } }]', "xfail.example", "leaves out x"),
    (C, 'skip = [{ reason = "r", elements = "got > 1" }]', "skip.elements", "unknown key"),
    (C, 'skip = [{ when = "kk > 1", reason = "r" }]', "skip.when", "did you mean `k`?"),
    (C, "tolerance = 1e-3", "tolerance", "a table with rtol, atol"),
    (C, "tolerance = { rtol = nan }", "tolerance.rtol", "at least 0"),
    (C, 'timeout = "2s"', "timeout", "expected a number"),
    (C, "seeds = 0", "seeds", "at least 1"),
    (C, 'inputs = ["norml"]', "inputs", "did you mean `normal`?"),
    (C, 'inputs = [{ x = "normal(1)" }]', "inputs", "normal(mean, sd)"),
    (C, 'layouts = ["sideways"]', "layouts", "transposed"),
    (C, 'modes = ["eager"]', "modes", "has no mode `eager`"),
    (C, 'directions = ["backward"]', "directions", "name the gradient function"),
    (C, 'backward = { args = ["dx"] }', "backward.entry", "it is missing"),
    (C, "attrs = { eps = 1 }", "attrs.eps", "softmax has no attr `eps`"),
    (C, 'defines = { "A B" = 1 }', "defines.A B", "cannot be the name of a macro"),
    (C, "tune = { B = [] }", "tune.B", "at least one value"),
    (C, 'restrictions = "B > 2"\ntune = { B = [1, 2] }', "restrictions", "none of the 2"),
    (C, 'buffers = { r = { shape = ["m"] } }', "buffers.r", "name `r` in `args`"),
    (C, 'inplace = { x = "y" }', "inplace.x", "the output comes first"),
    (C, "align = 24", "align", "a power of two"),
    (C, 'compute = "int8"', "compute", "computes with floats"),
    (C, 'subnormals = "flsh"', "subnormals", "did you mean `flush`?"),
    (C, "domain = [2, 1]", "domain", "[low, high]"),
    (C, 'checks = "kk.py:softmax"', "checks", "did you mean `k.py`?"),
    (C, 'checks = "k.py:sofmax"', "checks", "did you mean `softmax`?"),
    (C, 'include_dirs = "inc"', "include_dirs", "no folder `inc`"),
    (C, "goldens = { inputs.x = [[1, 2]], expect.y = [[1]] }", "goldens", "must be [1, 2]"),
    (C, "dtypes = [float32]", "invalid TOML", "Strings need quotes"),
    (C, "seeds =\xa02", "invalid TOML", "no-break space"),
    (C, "entry = “f”", "invalid TOML", "straight quotes"),
]


@pytest.mark.parametrize(
    ("head", "line", "key", "advice"), ON_LINE_FOUR, ids=[row[1] for row in ON_LINE_FOUR]
)
def test_a_mistake_is_reported_once_with_its_place(refusal, head, line, key, advice):
    message = refusal(f"{head}{line}\n")
    assert message.startswith(f"s.toml:4: {key}: ")
    assert advice in message


@pytest.mark.parametrize(
    ("suite", "start", "advice"),
    [
        (C.replace("softmax", "sofmax"), "s.toml:2: op: ", "did you mean `softmax`?"),
        (C.replace("k.c", "K.c"), "s.toml:3: source: ", "did you mean `k.c`?"),
        (C.replace("k.c", "s.toml"), "s.toml:1: backend: ", "choose from c, python"),
        ('[[kernel]]\nop = "softmax"', "s.toml:1: source: ", "it is missing"),
        (C + C, "s.toml:4: name: ", "`softmax-c` (the other is at s.toml:1)"),
        ('op = "softmax"', "s.toml:1: op: ", "belongs under [[kernel]]"),
        ("[[kernels]]", "s.toml:1: kernels: ", "did you mean `kernel`?"),
        ("", "s.toml: ", "there is no [[kernel]] table"),
    ],
)
def test_a_mistake_in_the_outline_of_a_suite(refusal, suite, start, advice):
    message = refusal(suite)
    assert message.startswith(start)
    assert advice in message


def test_an_include_cycle_is_spelled_out(refusal):
    message = refusal('include = "a.toml"', {"a.toml": '\ninclude = ["s.toml"]'})
    assert message == "a.toml:2: include: the includes form a cycle: s.toml -> a.toml -> s.toml"


def test_a_mistake_in_shared_defaults_is_reported_once_where_it_is_written(refusal):
    common = {"common.toml": '[defaults]\ndtypes = [\n  "f32",\n  "flaot16",\n]'}
    message = refusal(f'include = "common.toml"\n{C}{CUDA}', common)
    assert message.startswith("common.toml:4: defaults.dtypes: unknown dtype `flaot16`")


def test_an_op_file_that_does_not_load_is_reported_with_its_line(refusal):
    message = refusal(C.replace("softmax", "mine.py:f"), {"mine.py": "\n1 / 0"})
    assert "mine.py:2 does not load: ZeroDivisionError" in message


def test_the_command_reports_all_mistakes_at_once(folder):
    suite = """\
        include = ["broken.toml"]
        [[kernel]]
        op = "sofmax"
        source = "missing.c"
        dtypes = ["f33"]
        args = ["1 +"]
        [[kernel]]
        op = "matmul"
        source = "k.c"
        backend = "nope"
        shapes = [[1, 2]]
        colour = "\\u001b[31m"
        seeds = "\\u001b[31m"
    """
    write_files(folder, {"s.toml": suite, "broken.toml": "[[kernel]\n"})
    finished = orchestrate(folder, "list", "s.toml", "absent.toml")
    assert finished.status == 2
    places = [line.partition(": ")[0] for line in finished.text.splitlines()]
    lines = [3, 4, 5, 6, 10, 11, 12, 13]
    assert [place for place in places if ".toml:" in place] == [
        "broken.toml:1",
        *(f"s.toml:{line}" for line in lines),
    ]
    assert "there is no file `absent.toml`" in finished.text
    assert "Traceback" not in finished.text
    assert "\x1b" not in finished.text
