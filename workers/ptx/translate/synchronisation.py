"""Barriers, fences and the collectives of a warp."""

from workers.ptx.syntax import Operand
from workers.ptx.translate.emitter import Emitter, Handler, Operands
from workers.ptx.translate.lanewise import Rule, rule
from workers.ptx.translate.memory import SCOPES, mbarrier_step, take_space
from workers.ptx.translate.opcode import Opcode
from workers.ptx.translate.steps import Slot

# As the enums of runtime/barriers.c and runtime/collectives.c have them.
_BARRIERS = ("sync", "arrive", "popc", "and", "or")
_COLLECTIVES = (
    *("sync", "up", "down", "bfly", "idx", "all", "any", "uni", "ballot", "match.any", "match.all"),
    *("add", "min.u32", "max.u32", "min.s32", "max.s32", "and", "or", "xor"),
)


def _barrier(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    if opcode.has("warp") and opcode.has("sync"):
        opcode.done()
        (members,) = operands
        _collective(emitter, "sync", members, "_", [])
        return
    opcode.has("cta")
    is_aligned = opcode.has("aligned") or opcode.name == "bar"
    result: Operand = "_"
    vote: Operand = 0
    if opcode.has("red"):
        kind = opcode.one_of(_BARRIERS[2:])
        opcode.one_of(("u32", "pred"))
        result, number, *count, vote = operands
    else:
        kind = opcode.one_of(_BARRIERS[:2])
        number, *count = operands
    opcode.done()
    place = 0
    if is_aligned and not count:  # All of the block's threads must come to this very barrier.
        instruction, places = emitter.instruction, emitter.program.places
        place = places.setdefault(instruction.source or id(instruction), len(places) + 1)
    inputs = [
        emitter.exact_source(each, "u32") for each in (number, count[0] if count else 0, vote)
    ]
    outputs = emitter.exact_targets(result)
    emitter.emit("ptx_barrier", [_BARRIERS.index(kind), place, *inputs, *outputs], outputs)


def _collective(
    emitter: Emitter, kind: str, members: Operand, results: Operand, inputs: list[Slot]
) -> None:
    outputs = [*emitter.exact_targets(results), emitter.program.sink][:2]
    inputs = [*inputs, *[emitter.program.constant(0)] * 3][:3]
    mask = emitter.exact_source(members, "b32")
    emitter.emit("ptx_collective", [_COLLECTIVES.index(kind), mask, *outputs, *inputs], outputs)


def _exchange(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    opcode.one_of(("sync",))
    results, *sources, members = operands
    kind = opcode.one_of((*_COLLECTIVES, "min", "max"))
    element = opcode.one_of(("pred", "b32", "u32", "s32", "b64"))
    opcode.done()
    if len(sources) != (3 if opcode.name == "shfl" else 1):
        raise ValueError("there are too many or too few")
    inputs = [emitter.exact_source(each, element) for each in sources]
    if element == "b64":
        whole, inputs = inputs, [Slot(4), Slot(4)]
        emitter.compute(Rule((("u32", "a"), ("u32", "a >> 32")), ("u64",)), inputs, whole)
    if opcode.name == "match":
        kind = f"match.{kind}"
    elif kind in ("min", "max"):
        kind = f"{kind}.{element}"
    if kind not in _COLLECTIVES:
        raise opcode.unsupported()
    emitter.program.may_read_undefined |= opcode.name == "shfl"
    _collective(emitter, kind, members, results, inputs)


def _active_mask(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    opcode.one_of(("b32",))
    opcode.done()
    (result,) = operands
    outputs = emitter.exact_targets(result)
    emitter.emit("ptx_active_mask", outputs, outputs)


def _fence(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    opcode.maybe(("sc", "acq_rel", "acquire", "release"))
    scope = opcode.one_of((*SCOPES, "gl"))
    opcode.done()
    emitter.emit("ptx_fence", [int(scope == "cta")])


def _mbarrier(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    operation = opcode.one_of(
        ("init", "inval", "arrive", "arrive_drop", "test_wait", "try_wait", "pending_count")
    )
    space = take_space(opcode)
    is_by_parity = opcode.has("parity")
    opcode.ignore("b64", "noComplete", "release", "acquire", "cta")
    opcode.done()
    if operation == "pending_count":
        result, token = operands
        how = rule("u32", "a & 0x1fffff", "u64")
        emitter.compute(how, emitter.targets(result), [emitter.source(token, "b64")])
        return
    padded: list[Operand] = [*operands, 1]
    result, address, value, *_ = ["_", *padded] if operation in ("init", "inval") else padded
    if operation.endswith("_wait"):
        operation = "parity" if is_by_parity else "test"
    outcome = Slot(8)
    mbarrier_step(emitter, operation, space, address, value, outcome)
    emitter.compute(rule("u64", "a", "u64"), emitter.targets(result), [outcome])


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("bar", "barrier"), _barrier),
    **dict.fromkeys(("shfl", "vote", "match", "redux"), _exchange),
    **dict.fromkeys(("fence", "membar"), _fence),
    "activemask": _active_mask,
    "mbarrier": _mbarrier,
}
