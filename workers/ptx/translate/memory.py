"""Loads, stores, atomics and asynchronous copies."""

from collections.abc import Sequence
from functools import cache

from workers.ptx import native
from workers.ptx.syntax import TYPE_BITS, Address, Operand
from workers.ptx.translate.emitter import (
    Emitter,
    Handler,
    Operands,
    Pointer,
    as_tuple,
    integer,
    width_of,
)
from workers.ptx.translate.floating import FLOATS, Format
from workers.ptx.translate.lanewise import c_type, register, rule
from workers.ptx.translate.movement import copy
from workers.ptx.translate.opcode import Opcode
from workers.ptx.translate.steps import Argument, Slot

SPACES = {
    "global": native.GLOBAL,
    "const": native.GLOBAL,
    "shared": native.SHARED,
    "shared::cta": native.SHARED,
    "local": native.LOCAL,
}
SCOPES = ("cta", "gpu", "sys")
_VECTORS = {"v2": 2, "v4": 4, "v8": 8}
_REST = 4
"""How many arguments say where a step goes in memory."""


def take_space(opcode: Opcode) -> int:
    space = opcode.maybe(SPACES)
    return SPACES[space] if space else native.GENERIC


def site(
    emitter: Emitter, flags: int, address: Operand, *, writes: bool, wide: bool = False
) -> list[Argument]:
    """The first arguments of a step that touches memory. The runtime's own steps need `wide`."""
    program = emitter.program
    base, offset, named_space = emitter.pointer(address)
    if named_space is not None:
        flags = flags & ~3 | named_space
    if wide and base.width == 4:
        base = emitter.computed(rule("u64", "a", "u32"), base)
    origin = emitter.origin(address) if flags & 3 != native.LOCAL else frozenset()
    if flags & 3 in (native.GENERIC, native.GLOBAL):
        (program.written_origins if writes else program.read_origins).add(origin)
    flags |= native.STORES * writes
    flags |= native.MERGED * (id(emitter.instruction) in emitter.merged_stores)
    return [flags, program.origin_number(origin), base, offset]


def local_site(pointer: Pointer) -> list[Argument]:
    return [native.LOCAL, 0, pointer.base, pointer.offset]


def _addresses(width: int) -> str:
    return (
        "u64 address[32] ALIGNED; s64 offset = (s32)s->arg[3];\n"
        f"const u{8 * width} *base = {register(width, 2)};\n"
        "EACH_LANE address[l] = base[l] + offset;\n"
    )


@cache
def _transfer_code(is_load: bool, kind: str, address_width: int, widths: tuple[int, ...]) -> str:
    count, element = len(widths), c_type(kind)
    call = f"(w, s, mask, address, {count} * sizeof({element}), data);"
    lines = [f"{_addresses(address_width)}{element} data[{32 * count}] ALIGNED;"]
    lines += [f"u{8 * w} *r{i} = {register(w, _REST + i)};" for i, w in enumerate(widths)]
    if is_load:
        puts = (
            f"put_u{8 * w}(r{i}, l, mask, data[{count} * l + {i}]);" for i, w in enumerate(widths)
        )
        return "\n".join([*lines, f"SERVICES->load{call}", f"EACH_LANE {{ {' '.join(puts)} }}"])
    gets = (f"data[{count} * l + {i}] = r{i}[l];" for i in range(count))
    return "\n".join([*lines, f"EACH_LANE {{ {' '.join(gets)} }}", f"SERVICES->store{call}"])


def transfer(
    emitter: Emitter, is_load: bool, where: list[Argument], kind: str, slots: Sequence[Slot]
) -> None:
    assert isinstance(where[2], Slot)
    code = _transfer_code(is_load, kind, where[2].width, tuple(slot.width for slot in slots))
    emitter.emit(code, [*where, *slots], slots if is_load else ())


def _ordering(opcode: Opcode) -> int:
    """The flags for an access's semantics and scope."""
    semantics = opcode.maybe(("relaxed", "acquire", "release", "acq_rel"))
    flags = native.BLOCK_SCOPE * (opcode.maybe(SCOPES) == "cta")
    flags |= native.RELEASE * (semantics in ("release", "acq_rel"))
    return flags | native.STRONG * (semantics is not None)


def _load_or_store(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    is_load = opcode.name != "st"
    values, address = operands[:2] if is_load else reversed(operands[:2])
    flags = take_space(opcode) | _ordering(opcode)
    is_volatile = opcode.maybe(("volatile", "cv", "mmio"))
    if is_volatile and id(emitter.instruction) not in emitter.volatile_data:
        # A volatile load of shared memory that polls no flag relies on lockstep.
        flags |= native.STRONG_IF_GLOBAL if is_load else native.STRONG
    if id(emitter.instruction) in emitter.atomic_loads:
        flags |= native.STRONG
    if id(emitter.instruction) in emitter.stores_of_sums and flags & 3 != native.LOCAL:
        flags |= native.LANES_AGREE
    flags |= native.NOT_COHERENT * (opcode.maybe(("nc",)) is not None)
    is_parameter = opcode.maybe(("param", "param::entry", "param::func")) is not None
    count, kind = _VECTORS.get(opcode.maybe(_VECTORS) or "", 1), opcode.type()
    opcode.ignore("L1::", "L2::", "weak", "ca", "cg", "cs", "lu", "wb", "wt")
    opcode.done()
    items, size = as_tuple(values), TYPE_BITS[kind] // 8
    if len(items) != count:
        raise ValueError(f"it moves {count} values")
    if count * size > 32:
        raise opcode.unsupported()
    if is_load and isinstance(address, Address) and address.base in emitter.kernel_parameters:
        start = emitter.kernel_parameters[address.base] + address.offset
        if not 0 <= start <= emitter.program.signature.size - count * size:
            raise ValueError("it reads outside the parameters")
        for index, item in enumerate(items):
            at = start + index * size
            preset = emitter.program.preset(native.Preset.PARAMETER, at, width_of(kind), size)
            copy(emitter, item, preset, kind)
        return
    if is_parameter:
        flags |= native.GLOBAL if emitter.function.is_kernel else native.LOCAL
    slots = emitter.targets(values) if is_load else [emitter.source(x, kind) for x in items]
    transfer(emitter, is_load, site(emitter, flags, address, writes=not is_load), kind, slots)


_UPDATES = {
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "exch": "b",
    "cas": "a == b ? c : a",
    "add": "a + b",
    "inc": "a >= b ? 0 : a + 1",
    "dec": "a == 0 || a > b ? b : a - 1",
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
}


@cache
def _update_code(kind: str, expression: str, widths: tuple[int, ...]) -> tuple[str, str]:
    address, result, *inputs = widths
    element = c_type(kind)
    combine = f"{element} a = old, b = first, c = second; return {expression};"
    b, c = (register(width, _REST + 1 + index) for index, width in enumerate(inputs))
    return combine, (
        f"{_addresses(address)}u64 b[32] ALIGNED, c[32] ALIGNED, old[32] ALIGNED;\n"
        f"EACH_LANE b[l] = {b}[l], c[l] = {c}[l];\n"
        f"SERVICES->update(w, s, mask, address, sizeof({element}), HELPER, b, c, old);\n"
        f"EACH_LANE put_u{8 * result}({register(result, _REST)}, l, mask, ({element})old[l]);"
    )


def _update(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    result, address, first, *rest = operands if opcode.name == "atom" else ("_", *operands)
    space = take_space(opcode)
    flags = space | _ordering(opcode) | native.STRONG
    flags |= native.OBSERVES * (id(emitter.instruction) in emitter.observing_atomics)
    operation, kind = opcode.one_of(_UPDATES), opcode.type()
    opcode.ignore("L2::", "noftz")
    opcode.done()
    expression = _UPDATES[operation]
    if kind in FLOATS and operation != "exch":
        if operation != "add":
            raise opcode.unsupported()
        form = Format(kind, flushes=kind == "f32" and space != native.SHARED)
        added = form.each(2, lambda a, b: form.bits(f"{form.value(a)} + {form.value(b)}"))
        expression = added.outputs[0][1]
    if operation == "cas" and not rest:
        raise ValueError("the new value is missing")
    inputs = [emitter.source(each, kind) for each in (first, rest[0] if operation == "cas" else 0)]
    where, (old,) = site(emitter, flags, address, writes=True), emitter.targets(result)
    assert isinstance(where[2], Slot)
    widths = tuple(slot.width for slot in (where[2], old, *inputs))
    combine, body = _update_code(kind, expression, widths)
    helper = f"static u64 HELPER(u64 old, u64 first, u64 second) {{ {combine} }}"
    emitter.emit(f"{helper}\f{body}", [*where, old, *inputs], [old])


def _copy_async(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    opcode.one_of(("async",))
    if opcode.has("commit_group"):
        emitter.emit("ptx_commit_copies", [])
    elif opcode.has("wait_group"):
        (pending,) = operands
        emitter.emit("ptx_wait_for_copies", [integer(pending)])
    elif opcode.has("wait_all"):
        emitter.emit("ptx_wait_for_copies", [-1])
    elif opcode.has("mbarrier") and opcode.has("arrive") and opcode.has("b64"):
        (address,) = operands
        operation = "copies_arrive" if opcode.has("noinc") else "copies"
        mbarrier_step(emitter, operation, take_space(opcode), address, 1, emitter.program.sink)
    else:
        _start_copy(emitter, opcode, operands)
    opcode.done()


def _start_copy(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    opcode.one_of(("ca", "cg"))
    opcode.one_of(("shared", "shared::cta"))
    opcode.one_of(("global",))
    target, source, size, *rest = operands[:-1] if opcode.has("L2::cache_hint") else operands
    opcode.ignore("L2::")
    if size not in (4, 8, 16):
        raise ValueError("it copies 4, 8 or 16 bytes")
    if rest and emitter.body.registers.get(str(rest[0]).lstrip("!")) == "pred":
        ignores = emitter.source(rest[0], "pred")
        wanted = emitter.computed(rule("u32", f"a ? 0 : {size}", "pred"), ignores)
    else:
        wanted = emitter.exact_source(rest[0] if rest else size, "u32")
    to = site(emitter, native.SHARED, target, writes=True, wide=True)
    read = site(emitter, native.GLOBAL, source, writes=False, wide=True)
    emitter.emit("ptx_copy_async", [*to, integer(size), wanted, read[2]])
    emitter.emit("ptx_trap", read)  # It only holds arguments: the step before it skips it.


_MBARRIER = ("init", "inval", "arrive", "arrive_drop", "test", "parity", "copies", "copies_arrive")


def mbarrier_step(
    emitter: Emitter, operation: str, space: int, address: Operand, value: Operand, result: Slot
) -> None:
    operand = emitter.source(value, "u64")
    if operand.width == 4:
        operand = emitter.computed(rule("u64", "a", "u32"), operand)
    where = site(emitter, space, address, writes=False, wide=True)
    emitter.emit("ptx_mbarrier", [*where, _MBARRIER.index(operation), operand, result], [result])


def _hint(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    """Caches are not modelled, so advice to them does nothing."""
    if opcode.name == "createpolicy":
        copy(emitter, operands[0], emitter.program.constant(0, 8), "b64")


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("ld", "ldu", "st"), _load_or_store),
    **dict.fromkeys(("atom", "red"), _update),
    **dict.fromkeys(("prefetch", "prefetchu", "applypriority", "createpolicy"), _hint),
    "cp": _copy_async,
}
