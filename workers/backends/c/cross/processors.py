"""The processors that QEMU stands in for, and which of their models suit a kernel."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from workers.backends.build import binaries
from workers.model.device import CPU, Emulator
from workers.model.kernel import Kernel

VECTOR_BITS = (128, 256, 512)


class Processor(NamedTuple):
    name: str
    """As `uname` and `--emulate` have it."""
    loader: str
    plain: str
    """What a model's name says if its vectors have no length to vary."""
    features: str
    vector: str
    """The feature whose vectors differ in length between chips."""
    vector_features: str
    base: str
    """The `-march` to which extensions are added."""
    extensions: Mapping[str, str]
    """What each feature adds to it, in the order that compilers want."""
    enables_vector: str
    """Matches flags that let the compiler use those vectors."""
    may_enable_vector: str
    """Matches flags that might."""

    @property
    def triple(self) -> str:
        return f"{self.name}-linux-gnu"

    def model(self, bits: int) -> Emulator:
        kind = f"{self.vector.upper()} {bits}" if bits else self.plain
        features = f"{self.name} {self.features} {self.vector_features if bits else ''}".split()
        name = f"emulated {self.name} {kind}".strip()
        return Emulator(self.name, CPU.name, name, frozenset(features))


AARCH64 = Processor(
    name="aarch64",
    loader="ld-linux-aarch64.so.1",
    plain="NEON",
    features="fp asimd neon fp16 fphp asimdhp fp16fml asimdfhm dotprod asimddp i8mm bf16 asimdrdm "
    "fcma frint jscvt atomics lrcpc crc32 aes pmull sha1 sha2 sha3 sha512",
    vector="sve",
    vector_features="sve sve2 svei8mm svebf16 svef32mm svef64mm svebitperm",
    base="armv8.2-a",
    extensions={
        **{name: f"+{name}" for name in ("fp16", "fp16fml", "dotprod", "i8mm", "bf16")},
        **{"asimdhp": "+fp16", "asimdfhm": "+fp16fml", "asimddp": "+dotprod"},
        **{"sve": "+sve", "sve2": "+sve2", "svei8mm": "+sve+i8mm", "svebf16": "+sve+bf16"},
    },
    enables_vector=r"-m(?:arch|cpu)=(?!\S*\+nosve\b)(?:armv9|\S*\+sve)",
    may_enable_vector=r"-march=native"
    r"|-mcpu=(?!generic|apple|ampere1|thunderx|neoverse-[ne]1|cortex-a[357]\d[a-z]*\b|cortex-x1)",
)
RISCV64 = Processor(
    name="riscv64",
    loader="ld-linux-riscv64-lp64d.so.1",
    plain="",
    features="zba zbb zbs zfh zfhmin",
    vector="rvv",
    vector_features="rvv zvfh zvfhmin",
    base="rv64gc",
    extensions={"rvv": "v"}
    | {name: f"_{name}" for name in ("zfh", "zfhmin", "zba", "zbb", "zbs", "zvfh", "zvfhmin")},
    enables_vector=r"-march=(?:rv64[a-y\dp]*v|rv64\S*_(?:v|zve)|rva23)",
    may_enable_vector=r"-march=native|-mcpu=",
)
PROCESSORS = {each.name: each for each in (AARCH64, RISCV64)}

_FLAGS = {
    "aarch64": r"-march=armv[89]|-msve-|-mcpu=(?:neoverse|cortex|apple|a64fx|ampere|grace|thunderx)"
    r"|(?:^|[\s/=])(?:aarch64|arm64)-(?:\w+-)?linux",
    "riscv64": r"-march=rv|-mrvv-|-mcpu=(?:sifive|spacemit)|(?:^|[\s/=])riscv64-(?:\w+-)?linux",
    "x86_64": r"(?:^|\s)-m(?:64\b|avx|s?sse|fma|f16c|amx|bmi|arch=(?!native))",
}
_HEADERS = {
    "aarch64": rb"arm_(?:neon|sve|acle|fp16|bf16)\.h",
    "riscv64": rb"riscv_vector\.h",
    "x86_64": rb"\w+intrin\.h",
}
_ELF_NAMES = {elf: name for name, elf in binaries.EMULATED.items()} | {"x86-64": "x86_64"}
_DIRECTIVE = re.compile(rb"^[ \t]*#[ \t]*(if|endif|include)[ \t<\"]*([\w.]*)", re.MULTILINE)
_OWN_TARGET = re.compile(
    rb"(?:target\w*[ \t(]+\"[^\"\n]*|\.arch\w*[ \t][^\n]*|\.option[ \t]+arch[^\n]*)"
    rb"(?:sve|armv9|\+v\b|\+zve|gcv)"
)
"""Code that turns the vectors on for itself, and so may choose at run time."""


def vector_bits(emulator: Emulator) -> int:
    """0 for a model without SVE or RVV."""
    last = emulator.model.rpartition(" ")[2]
    return int(last) if last.isdigit() else 0


def models(processor: Processor, kernel: Kernel) -> list[Emulator]:
    """One for each vector length, if the kernel's code may depend on that. Otherwise one."""
    flags = _command_line(kernel)
    needed = {*kernel.requires, *implied_features(kernel)}
    if exact := re.search(r"-m(?:sve|rvv)-vector-bits=(\d+)", flags):
        return [processor.model(int(exact[1]))]
    least = max(map(int, re.findall(r"zvl(\d+)b", flags)), default=0)
    lengths = [bits for bits in VECTOR_BITS if bits >= least] or [least]
    if "-mrvv-vector-bits=zvl" in flags:
        lengths = lengths[:1]
    is_vector = not needed.isdisjoint(processor.vector_features.split())
    if not is_vector and not re.search(processor.may_enable_vector, flags):
        may_choose = kernel.libraries or any(map(_may_choose, kernel.files.values()))
        lengths = [0, *lengths] if may_choose else [0]
    return [processor.model(bits) for bits in lengths]


def implied_features(kernel: Kernel) -> tuple[str, ...]:
    """The processor that its compiler, flags, binaries or headers are for, and SVE or RVV."""
    flags = _command_line(kernel)
    headers = [name for path in kernel.sources for name in _includes(kernel.files.get(path, b""))]
    built_for = (binaries.processor(kernel.files.get(path, b"")[:20]) for path in kernel.sources)
    clues = [
        *(name for name, pattern in _FLAGS.items() if re.search(pattern, flags)),
        *(_ELF_NAMES[name] for name in built_for if name in _ELF_NAMES),
        *(n for n, pattern in _HEADERS.items() if any(re.fullmatch(pattern, h) for h in headers)),
    ]
    if not clues or not (processor := PROCESSORS.get(clues[0])):
        return tuple(clues[:1])
    is_included = not {b"arm_sve.h", b"riscv_vector.h"}.isdisjoint(headers)
    is_included &= not any(map(_may_choose, kernel.files.values()))
    if is_included or re.search(processor.enables_vector, flags):
        return processor.name, processor.vector
    return (processor.name,)


def architecture_flags(processor: Processor, kernel: Kernel, *more: str) -> tuple[str, ...]:
    """An `-march` with what the kernel requires and `more`, unless it has one of its own."""
    if re.search(r"-m(?:arch|cpu)=", _command_line(kernel)):
        return ()
    needed = {*kernel.requires, *implied_features(kernel), *more}
    needed |= {processor.vector} if needed & {*processor.vector_features.split()} else set()
    added = dict.fromkeys(text for name, text in processor.extensions.items() if name in needed)
    return (f"-march={processor.base}{''.join(added)}",) if added else ()


def _command_line(kernel: Kernel) -> str:
    return " ".join(chain([kernel.compiler or ""], kernel.flags, *kernel.source_flags.values()))


@lru_cache(maxsize=256)
def _may_choose(content: bytes) -> bool:
    """Whether a file may hold code for SVE or RVV that no flag tells of."""
    return content.startswith((binaries.ELF, b"!<")) or bool(_OWN_TARGET.search(content))


@lru_cache(maxsize=256)
def _includes(content: bytes) -> tuple[bytes, ...]:
    """The headers that a source includes under no condition."""

    def found() -> Iterator[bytes]:
        depth = 0
        for word, name in _DIRECTIVE.findall(content):
            depth += {b"if": 1, b"endif": -1}.get(word, 0)
            if word == b"include" and not depth:
                yield name

    return tuple(found())
