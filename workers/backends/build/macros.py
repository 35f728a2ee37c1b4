"""The macros that a native source is built with: element types, defines and tuning parameters."""

from collections.abc import Mapping

from workers.model.case import Scalar, Variant
from workers.model.kernel import Kernel
from workers.ops.op import Op

C_TYPES = {
    "float16": "_Float16",
    "bfloat16": "uint16_t",
    "float32": "float",
    "float64": "double",
    "float8_e4m3fn": "uint8_t",
    "float8_e5m2": "uint8_t",
    "float8_e4m3fnuz": "uint8_t",
    "float8_e5m2fnuz": "uint8_t",
    "float8_e8m0fnu": "uint8_t",
    "int8": "int8_t",
    "int16": "int16_t",
    "int32": "int32_t",
    "int64": "int64_t",
    "uint8": "uint8_t",
    "uint16": "uint16_t",
    "uint32": "uint32_t",
    "bool": "uint8_t",
}
CUDA_TYPES = C_TYPES | {"float16": "__half", "bfloat16": "__nv_bfloat16"}
OPENCL_TYPES = {
    "float16": "half",
    "bfloat16": "ushort",
    "float32": "float",
    "float64": "double",
    "float8_e4m3fn": "uchar",
    "float8_e5m2": "uchar",
    "float8_e4m3fnuz": "uchar",
    "float8_e5m2fnuz": "uchar",
    "float8_e8m0fnu": "uchar",
    "int8": "char",
    "int16": "short",
    "int32": "int",
    "int64": "long",
    "uint8": "uchar",
    "uint16": "ushort",
    "uint32": "uint",
    "bool": "uchar",
}


def macros(kernel: Kernel, variant: Variant, op: Op, types: Mapping[str, str]) -> dict[str, str]:
    """The macros of one build. `types` maps each dtype to the back end's name for it."""
    main = variant.dtypes[op.parsed.tensors[0].name]
    buffers = {name: buffer.dtype or main for name, buffer in kernel.buffers.items()}
    tensors = {f"{name.upper()}_DTYPE": dtype for name, dtype in (variant.dtypes | buffers).items()}
    found = {}
    for macro, dtype in {"DTYPE": main, **tensors}.items():
        found[macro] = types[dtype]
        found[f"{macro}_{dtype.upper()}"] = "1"
    found |= {f"{name}_FORMAT_{each}".upper(): "1" for name, each in variant.formats.items()}
    return found | {name: _text(value) for name, value in kernel.constants(variant).items()}


def define_flags(kernel: Kernel, variant: Variant, op: Op, types: Mapping[str, str]) -> list[str]:
    """The macros as `-D` flags, sorted so that equal macros share a build."""
    return sorted(f"-D{name}={text}" for name, text in macros(kernel, variant, op, types).items())


def _text(value: Scalar) -> str:
    return str(int(value) if isinstance(value, bool) else value)
