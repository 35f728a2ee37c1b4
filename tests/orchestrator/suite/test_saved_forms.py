"""A suite as people save it reads the same as a clean one."""

import pytest

from orchestrator.errors import UsageError
from orchestrator.suite import load_suites

CLEAN = """\
# Vérifié
[defaults]
dtypes = ["float16"]

[[kernel]]
op = "layer_norm"
backend = "c"
source = ["k.c"]
shapes = [[32, 64]]
inputs = ["normal"]
layouts = ["offset"]
attrs = { eps = [1.0] }
flags = ["-O3", "-mavx2"]
where = ["k > 1"]
include_dirs = ["inc/sub"]
"""


@pytest.fixture
def saved(folder):
    (folder / "inc/sub").mkdir(parents=True)

    def saved(data):
        (folder / "s.toml").write_bytes(data)
        return load_suites(["s.toml"])

    return saved


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_and_line_ends(saved, encoding, newline):
    text = CLEAN.replace("\n", newline)
    assert saved(text.encode(encoding)) == saved(CLEAN.encode())
    with pytest.raises(UsageError, match=r"^s\.toml:16: seeds: "):
        saved(f"{text}seeds = 0".encode(encoding))


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("[[kernel]]", "[[Kernel]]"),
        ("[[kernel]]", "[kernel]"),
        ("dtypes", "DTypes"),
        ("include_dirs", "include-dirs"),
        ("inc/sub", r"inc\\sub"),
        ("layer_norm", "Layer_Norm"),
        ("layer_norm", "LayerNorm"),
        ('"c"', '"C"'),
        ('["float16"]', '"FP16"'),
        ('["float16"]', '[" half ", "torch.float16"]'),
        ('["k.c"]', '"./k.c"'),
        ("[[32, 64]]", '"32x64"'),
        ("[[32, 64]]", '["32 X 64"]'),
        ("[[32, 64]]", '["32×64"]'),
        ("[[32, 64]]", '["(32, 64)"]'),
        ("[[32, 64]]", "[32, 64]"),
        ("[[32, 64]]", "{ M = 32, K = 64 }"),
        ('["normal"]', '"Normal"'),
        ('["offset"]', '"OFFSET"'),
        ("[1.0]", "1"),
        ('["-O3", "-mavx2"]', '"-O3 -mavx2"'),
        ('["k > 1"]', '" k > 1 "'),
    ],
)
def test_spellings(saved, clean, typed):
    assert clean in CLEAN
    assert saved(CLEAN.replace(clean, typed).encode()) == saved(CLEAN.encode())


def test_another_encoding_is_refused_with_the_line(saved):
    with pytest.raises(UsageError, match=r"s\.toml:1: .*save it as UTF-8"):
        saved(CLEAN.encode("cp1252"))
