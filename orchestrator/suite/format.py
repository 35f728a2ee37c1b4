"""A suite file as it is written. Validation and the JSON Schema both come from these structs.

Wherever a list is expected, a single value stands for a list of one.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from workers.formats.elements import Ties
from workers.model.case import Direction, Layout, Scalar, Tier
from workers.model.result import Check

MAX_BYTES_OF_PADDING = 4096
MAX_TIMEOUT = 7 * 24 * 3600


def _doc(text: str) -> Meta:
    return Meta(description=text)


Text = Annotated[str, Meta(min_length=1)]
DtypeName = Annotated[str, Meta(title="dtype")]
KindName = Annotated[str, Meta(title="device_kind")]
ProfileName = Annotated[str, Meta(title="profile")]
ExpressionForm = str | int | float | bool
NonNegative = Annotated[float, Meta(ge=0)]
Unsigned = Annotated[int, Meta(ge=0)]
Size = Unsigned | str
ShapeForm = Size | list[Size] | dict[str, Size | list[Size]]
StorageName = Annotated[str, Meta(title="storage")]
DtypeForm = StorageName | dict[str, StorageName]
Range = list[float]


class StrictTable(Struct, forbid_unknown_fields=True):
    pass


class LaunchTable(StrictTable):
    entry: Annotated[Text, _doc("The function to call.")] | None = None
    args: Annotated[list[ExpressionForm], _doc("Its arguments, in order.")] | None = None
    returns: Annotated[Text, _doc("The one-element output that it returns by value.")] | None = None
    grid: Annotated[list[ExpressionForm], _doc("Blocks along each axis.")] | None = None
    block: Annotated[list[ExpressionForm], _doc("Threads of a block along each axis.")] | None = (
        None
    )
    shared_memory: Annotated[ExpressionForm, _doc("Bytes of dynamic shared memory.")] | None = None


class BufferTable(StrictTable):
    shape: Annotated[list[ExpressionForm], _doc("Its sizes.")]
    dtype: Annotated[DtypeName, _doc("By default, the first input's.")] | None = None
    init: Annotated[Literal["poison", "zero"], _doc("What it holds at the start.")] = "poison"


class ToleranceTable(StrictTable):
    rtol: NonNegative = 0.0
    atol: NonNegative = 0.0


class RuleTable(StrictTable):
    reason: Annotated[Text, _doc("Shown in reports.")]
    when: Annotated[str | bool, _doc("The cases that it covers; by default, all.")] = True
    device_model: Annotated[Text, _doc("Only on models whose name contains this.")] | None = None
    device_kind: Annotated[KindName, _doc("Only on this kind of device.")] | None = None
    strict: Annotated[bool, _doc("Whether a pass under an `xfail` rule is an `xpass`.")] = True


class ExampleTable(StrictTable, kw_only=True):
    inputs: Annotated[dict[str, Any], _doc("Each input as nested lists, or one fill value.")] = {}
    shape: Annotated[ShapeForm, _doc("By default, what the nested lists show.")] | None = None
    attrs: dict[str, Scalar] = {}
    dtype: Annotated[DtypeForm, _doc("By default, every dtype of the kernel.")] | None = None


class XfailTable(RuleTable):
    check: Annotated[
        list[Check], _doc("The checks that it is known to fail; by default, any.")
    ] = []
    elements: Annotated[Text, _doc("The elements that are known to be wrong.")] | None = None
    example: Annotated[ExampleTable, _doc("Inputs on which it must fail.")] | None = None


class GoldenTable(ExampleTable, kw_only=True):
    expect: Annotated[
        dict[str, Any], _doc("Each output whole, or as slices: [{ start = [0], values = [1] }].")
    ]
    seed: Unsigned = 0
    offset: Unsigned = 0


class GoldensFile(StrictTable, kw_only=True):
    description: Annotated[str, _doc("Where the values come from.")] = ""
    goldens: list[GoldenTable]


class KernelTable(LaunchTable):
    name: Annotated[Text, _doc("Starts every id. By default OP-BACKEND.")] | None = None
    op: Annotated[str, Meta(title="op"), _doc("See `orchestrate ops`; or FILE.py:NAME.")] = ""
    reference: (
        Annotated[Text, _doc("In place of `op`: FILE.py:NAME, or a problem's file.")] | None
    ) = None
    example: (
        Annotated[Text, _doc("FILE.py:NAME that returns the reference's arguments.")] | None
    ) = None
    workloads: Annotated[Text, _doc("FILE.jsonl with a definition's workloads.")] | None = None
    backend: Annotated[str, Meta(title="backend"), _doc("By default, by the source.")] | None = None
    backward: Annotated[Text | LaunchTable, _doc("The gradient's entry or launch.")] | None = None
    setup: Annotated[Text | LaunchTable, _doc("An untimed step before the launch.")] | None = None

    source: Annotated[list[Text], _doc("Source files, with globs, or a prebuilt library.")] = []
    files: Annotated[list[Text], _doc("Further files that travel with it; globs allowed.")] = []
    include_dirs: Annotated[list[Text], _doc("Folders to search for headers.")] = []
    libraries: Annotated[list[Text], _doc("Names such as `m`, or paths, to link with.")] = []
    compiler: Annotated[Text, _doc("Such as `clang` or `nvcc`.")] | None = None
    flags: Annotated[list[str], _doc("Compiler flags.")] = []
    compile_commands: Annotated[Text, _doc("The project's compile_commands.json.")] | None = None
    defines: Annotated[dict[str, Scalar], _doc("Macros, and names for expressions.")] = {}
    kwargs: Annotated[dict[str, Any], _doc("Constant keywords for an array function.")] = {}
    tune: Annotated[dict[str, list[Scalar]], _doc("The values of each tuning parameter.")] = {}
    restrictions: Annotated[list[str], _doc("Conditions on the tuning parameters.")] = []

    dtypes: Annotated[list[DtypeForm], _doc("Names, or tables with one per tensor.")] | None = None
    shapes: Annotated[list[ShapeForm], _doc("By default, the op's edge shapes.")] | None = None
    attrs: Annotated[dict[str, list[Scalar]], _doc("The values to try for each attr.")] = {}
    inputs: (
        Annotated[
            list[ProfileName | dict[str, Scalar]], _doc("Profiles, or a distribution per input.")
        ]
        | None
    ) = None
    layouts: Annotated[list[Layout], _doc("How inputs lie in memory.")] | None = None
    directions: Annotated[list[Direction], _doc("By default, all that it has.")] | None = None
    modes: Annotated[list[str], _doc("The back end's modes, such as `compiled`.")] | None = None
    seeds: Annotated[int, Meta(ge=1), _doc("Draws per combination.")] = 1
    tier: Annotated[Tier, _doc("The last tier to try.")] | None = None
    where: Annotated[list[str], _doc("Conditions on the cases that it supports.")] = []

    buffers: Annotated[dict[str, BufferTable], _doc("Scratch, and saved values.")] = {}
    inplace: Annotated[dict[str, str], _doc("Each output to the input that it overwrites.")] = {}
    clobbers: Annotated[list[str], _doc("Inputs that it may change.")] = []
    accumulates: Annotated[list[str], _doc("Outputs that it adds to.")] = []
    overread: Annotated[
        int, Meta(ge=0, le=MAX_BYTES_OF_PADDING), _doc("Bytes that it may read past a tensor.")
    ] = 0
    align: Annotated[
        int, Meta(ge=1, le=MAX_BYTES_OF_PADDING), _doc("The alignment that it needs, in bytes.")
    ] = 1

    compute: Annotated[DtypeName, _doc("The type that it computes in.")] | None = None
    operands: Annotated[DtypeName, _doc("What it rounds factors to, such as `tf32`.")] | None = None
    ulps: Annotated[NonNegative, _doc("Further error allowed, in ulps of the output.")] = 0.0
    subnormals: Annotated[str, Meta(title="subnormals"), _doc("`keep` or `flush`.")] = "keep"
    finite: Annotated[bool, _doc("It supports finite values only.")] = False
    rounding: Annotated[str, Meta(title="rounding"), _doc("How it rounds its output.")] = "nearest"
    saturate: Annotated[bool, _doc("Overflow gives the largest finite value.")] = False
    ties: (
        Annotated[Ties, _doc("How a quantiser rounds ties. By default, as its format.")] | None
    ) = None
    min_scale: Annotated[NonNegative, _doc("A quantiser raises smaller scales to this.")] = 0.0
    domain: Annotated[Range | dict[str, Range], _doc("The inputs' [low, high].")] | None = None
    tolerance: Annotated[ToleranceTable | None, _doc("Replaces the derived bound.")] = None

    max_ulps: Annotated[NonNegative, _doc("The most that an output is off, in ulps.")] | None = None
    same_as: Annotated[Text, _doc("The kernel that it equals bit for bit.")] | None = None
    deterministic: Annotated[bool, _doc("Repeated launches agree bit for bit.")] = False
    broadcast: Annotated[bool, _doc("False if its inputs always have equal shapes.")] = True

    goldens: Annotated[list[Text | GoldenTable], _doc("Expected values, or files of them.")] = []
    checks: Annotated[list[Text], _doc("Your own checks, each FILE.py:FUNCTION.")] = []
    timeout: Annotated[float, Meta(gt=0, le=MAX_TIMEOUT), _doc("Seconds per launch.")] | None = None
    requires: Annotated[list[Text], _doc("Device features, such as `avx2` or `sm_90`.")] = []
    emulate: Annotated[list[Text], _doc("Emulators to run it on, such as `cuda`.")] = []
    sanitize: Annotated[bool, _doc("Run it under ASan and UBSan, or compute-sanitizer.")] = False
    xfail: Annotated[list[Text | XfailTable], _doc("Known failures.")] = []
    skip: Annotated[list[Text | RuleTable], _doc("Cases not to run.")] = []


class SuiteFile(StrictTable):
    include: Annotated[list[Text], _doc("Other suite files, or bundled suites' names.")] = []
    ops: Annotated[list[Text], _doc("Python files that declare ops of your own.")] = []
    defaults: KernelTable | None = None
    kernel: list[KernelTable] = []
