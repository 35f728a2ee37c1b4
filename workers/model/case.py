"""A case, which is a description from which any worker makes the same data, and its id."""

import re
import unicodedata
import zlib
from functools import lru_cache
from typing import Literal, get_args

from msgspec import Struct

from workers.formats.declaration import Format

Scalar = bool | int | float | str
Direction = Literal["forward", "backward"]
Effort = Literal["quick", "standard", "thorough"]
Layout = Literal["contiguous", "offset", "transposed", "stepped", "reversed", "broadcast", "far"]
Tier = Literal["example", "values", "shapes", "extremes"]
TIERS: tuple[Tier, ...] = get_args(Tier)
"""Each is further from the work that a kernel was written for than the one before."""

Inputs = str | dict[str, str]
"""An input profile's name, or a distribution for each input, such as `{"x": "normal(1, 0.3)"}`."""

MAX_CASES = 100_000_000
"""The most cases that one run may have."""
MAX_RANK = 32
GRID_LIMIT = 65_535
"""The limit of a 16-bit index, and of the later axes of a GPU's grid."""
DEFAULT_PROFILE = "normal"
DEFAULT_LAYOUT: Layout = "contiguous"


class Shape(Struct, frozen=True, omit_defaults=True):
    sizes: tuple[int, ...]
    """The list that a suite writes. With broadcasting, the output's shape."""
    operands: dict[str, tuple[int, ...]] | None = None
    """Each input's own shape, where they broadcast."""
    attrs: dict[str, Scalar] = {}
    """Attrs that belong to this shape, such as the axis that `{ m, k, n }` implies."""

    @property
    def label(self) -> str:
        if self.operands is None:
            return _sizes_label(self.sizes)
        return ",".join(f"{name}={_sizes_label(sizes)}" for name, sizes in self.operands.items())


class Variant(Struct, frozen=True, omit_defaults=True):
    """What makes one build of a kernel: its dtypes, mode and tuning parameters."""

    dtypes: dict[str, str]
    """The canonical dtype name of every input, output and gradient."""
    dtype: str
    """The dtypes in short, for ids and reports: `float32`, or `a=bfloat16,b=bfloat16,y=float32`."""
    mode: str | None = None
    """None is the back end's default mode."""
    params: dict[str, Scalar] = {}
    """Values of the kernel's `tune` parameters. One that is left out takes its first value."""
    formats: dict[str, Format] = {}
    """The format of each quantised tensor. `dtypes` then has the tensors that store it."""


class Case(Struct, frozen=True, omit_defaults=True):
    shape: Shape
    attrs: dict[str, Scalar] = {}
    """Every attr of the op."""
    inputs: Inputs = DEFAULT_PROFILE
    layout: Layout = DEFAULT_LAYOUT
    direction: Direction = "forward"
    draw: int = 0
    """Counts the cases that differ only in their random data."""
    golden: int | None = None
    """An index into the kernel's `goldens`."""
    values: dict[str, bytes] | None = None
    """The dense bytes of each input, in place of generated data. Shrinking sets them."""
    example: int | None = None
    """The index of the `xfail` rule whose example supplies `values`."""
    tier: Tier | None = None
    """Set by the `Matrix`, and kept by shrinking."""

    @property
    def is_from_suite(self) -> bool:
        """Whether the suite spells out the case's values, which shrinking must then leave alone."""
        return self.golden is not None or self.example is not None


@lru_cache(maxsize=256)
def _sizes_label(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes)) or "scalar"


@lru_cache(maxsize=4096)
def shell_safe(text: str) -> str:
    """The text in a form that needs no quoting in a shell. Texts that differ stay different."""
    return _replace_unsafe(text)


@lru_cache(maxsize=4096)
def kernel_label(name: str) -> str:
    """The start of a kernel's ids: like `shell_safe`, but with the letters of every script."""
    letters = "".join(c for c in name if not c.isascii() and unicodedata.category(c)[0] in "LMN")
    return _replace_unsafe(name, letters)


def ascii_id(kernel_name: str, case_id: str) -> str:
    """The id with only ASCII in the kernel's name, as older baselines and stores have it."""
    return shell_safe(kernel_name) + case_id.removeprefix(kernel_label(kernel_name))


def readable_id(kernel_name: str, case_id: str) -> str:
    """The inverse of `ascii_id`. Any other id stays as it is."""
    start, slash, rest = case_id.partition("/")
    return kernel_label(kernel_name) + slash + rest if start == shell_safe(kernel_name) else case_id


def _replace_unsafe(text: str, also_safe: str = "") -> str:
    safe = re.sub(rf"[^A-Za-z0-9_.,+={also_safe}-]+", "_", text)
    if safe == text and not text.startswith(("-", "=")):
        return text
    return f"{safe.strip('_-=')}_{zlib.crc32(text.encode()):08x}"


def _setting(name: str, value: Scalar) -> str:
    return shell_safe(f"{name}={str(value).lower() if isinstance(value, bool) else value}")


def _inputs_label(inputs: Inputs) -> str:
    if not isinstance(inputs, str):
        inputs = "+".join(f"{name}={text}" for name, text in sorted(inputs.items()))
    return shell_safe(inputs.replace(" ", "").replace("(", "_").replace(")", ""))


def variant_label(kernel_name: str, variant: Variant) -> str:
    """The part of an id that all cases of one build share. Tuning does not rename a case."""
    mode = f"/{shell_safe(variant.mode)}" if variant.mode else ""
    return f"{kernel_label(kernel_name)}/{variant.dtype}{mode}"


def case_label(case: Case, default_attrs: dict[str, Scalar]) -> str:
    """The part of an id after the build. Defaults are left out, so a new axis renames nothing."""
    parts = [case.shape.label]
    for name, value in case.attrs.items():
        if value != default_attrs.get(name):
            parts.append(_setting(name, value))
    if case.golden is not None:
        parts.append(f"golden={case.golden}")
    elif case.example is not None:
        parts.append(f"example={case.example}")
    elif case.inputs != DEFAULT_PROFILE:
        parts.append(_inputs_label(case.inputs))
    if case.layout != DEFAULT_LAYOUT:
        parts.append(case.layout)
    if case.direction != "forward":
        parts.append(case.direction)
    if case.draw:
        parts.append(f"draw={case.draw}")
    return "/".join(parts)
