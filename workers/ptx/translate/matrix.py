"""The tensor cores' instructions. A `wmma` fragment is held as the tiles of several `mma`."""

import re
from collections.abc import Sequence

from workers.ptx.syntax import Operand
from workers.ptx.translate.emitter import Emitter, Handler, Operands, as_tuple
from workers.ptx.translate.lanewise import rule
from workers.ptx.translate.memory import site, take_space
from workers.ptx.translate.opcode import Opcode
from workers.ptx.translate.products import (
    FACTOR_BITS,
    SUM_TYPES,
    Product,
    per_register,
    product_code,
    quad_product_code,
)
from workers.ptx.translate.steps import Argument, Slot

_TYPES = (*FACTOR_BITS, *SUM_TYPES)
_LAYOUTS = ("row", "col")


def _shape(opcode: Opcode) -> tuple[int, int, int]:
    opcode.one_of(("sync",))
    opcode.has("aligned")
    word = opcode.one_of([word for word in opcode.left if re.fullmatch(r"m\d+n\d+(k\d+)?", word)])
    m, n, k, *_ = (*map(int, re.findall(r"\d+", word)), 0)
    return m, n, k


def _product(opcode: Opcode, rows: int, depth: int, kinds: Sequence[str]) -> Product:
    bit_operation = opcode.maybe(("and", "xor")) if opcode.has("popc") else None
    d, a, b, c = kinds
    product = Product(
        rows, depth, d, a, b, c, d == "s32" and opcode.has("satfinite"), bit_operation
    )
    opcode.has("rn")
    opcode.done()
    is_known = d in SUM_TYPES and c in SUM_TYPES and a in FACTOR_BITS and b in FACTOR_BITS
    if not is_known or rows not in (8, 16) or not product.b_registers:
        raise opcode.unsupported()
    return product


def _sources(emitter: Emitter, operand: Operand, kind: str) -> list[Slot]:
    kind = kind if kind in ("f32", "f64") else "b32"
    return [emitter.exact_source(each, kind) for each in as_tuple(operand)]


def _multiply(emitter: Emitter, product: Product, *fragments: Sequence[Slot]) -> None:
    if tuple(map(len, fragments)) != product.counts:
        raise ValueError(f"its fragments have {product.counts} registers")
    slots = [slot for fragment in fragments for slot in fragment]
    emitter.emit(product_code(product), slots, fragments[0])


def _fragments(emitter: Emitter, product: Product, operands: Operands) -> list[list[Slot]]:
    d, *inputs = operands
    kinds = (product.a, product.b, product.c)
    sources = [_sources(emitter, x, kind) for x, kind in zip(inputs, kinds, strict=True)]
    emitter.emit("ptx_converge", [])
    return [emitter.exact_targets(d, 8 if product.d == "f64" else 4), *sources]


def _mma(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    m, n, k = _shape(opcode)
    by_row = [opcode.one_of(_LAYOUTS) == "row" for _ in "ab"]
    kinds = [opcode.one_of(_TYPES) for _ in "dabc"]
    if (m, n, k, kinds[1]) == (8, 8, 4, "f16"):
        opcode.done()
        d, a, b, c = kinds
        fragments = _fragments(emitter, Product(m, k, d, a, b, c), operands)
        slots = [slot for fragment in fragments for slot in fragment]
        if len(slots) != sum(4 if kind == "f16" else 8 for kind in (d, c)) + 4:
            raise ValueError("its fragments have other sizes")
        emitter.emit(quad_product_code(by_row[0], by_row[1], d, c), slots, fragments[0])
        return
    if by_row != [True, False] or n != 8:
        raise opcode.unsupported()
    product = _product(opcode, m, k, kinds)
    _multiply(emitter, product, *_fragments(emitter, product, operands))


def _wmma(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    action = opcode.one_of(("load", "store", "mma"))
    m, n, k = _shape(opcode)
    # A tile is 16 by 8, so a product with 8 rows and 32 columns is done as its transpose.
    is_transposed = n == 32
    m, n = (n, m) if is_transposed else (m, n)
    if action == "mma":
        _wmma_product(emitter, opcode, operands, (m, n, k), is_transposed)
    else:
        _wmma_move(emitter, opcode, operands, (m, n, k), is_transposed, action == "store")


def _wmma_product(
    emitter: Emitter, opcode: Opcode, operands: Operands, shape: Sequence[int], is_transposed: bool
) -> None:
    m, n, k = shape
    opcode.ignore(*_LAYOUTS)  # The loads have dealt with them.
    kinds = [kind for _ in range(4) if (kind := opcode.maybe(_TYPES))]
    if len(kinds) == 2:
        kinds[1:1] = ["f16", "f16"]
    if len(kinds) != 4:
        raise opcode.unsupported()
    product = _product(opcode, min(m, 16), k, kinds)
    d, a, b, c = _fragments(emitter, product, operands)
    a, b = (b, a) if is_transposed else (a, b)
    across = n // 8
    for tile in range(m // product.rows * across):
        indices = (tile, tile // across, tile % across, tile)
        parts = zip((d, a, b, c), indices, product.counts, strict=True)
        _multiply(emitter, product, *(slots[i * count :][:count] for slots, i, count in parts))


def _corners(role: str, kind: str, shape: Sequence[int]) -> tuple[list[tuple[int, int]], int]:
    """For each register, the row and column of lane 0; and the columns from one lane to the next.

    B is described as its transpose.
    """
    m, n, k = shape
    rows = min(m, 16)
    tops, halves = range(0, m, rows), range(0, rows, 8)
    if role == "c":
        columns = (0,) if kind == "f16" else (0, 1)
        tiles = [(top, left) for top in tops for left in range(0, n, 8)]
        return [(t + half, x + j) for t, x in tiles for half in halves for j in columns], 2
    pitch = per_register(kind)
    starts = range(0, k, 4 * pitch)
    if role == "a":
        return [(top + half, x) for top in tops for x in starts for half in halves], pitch
    return [(top, x) for top in range(0, n, 8) for x in starts], pitch


def _wmma_move(
    emitter: Emitter,
    opcode: Opcode,
    operands: Operands,
    shape: Sequence[int],
    is_transposed: bool,
    stores: bool,
) -> None:
    role = opcode.one_of(("a", "b", "c", "d")).replace("d", "c")
    is_by_row, space = opcode.one_of(_LAYOUTS) == "row", take_space(opcode)
    kind = opcode.one_of(SUM_TYPES if role == "c" else FACTOR_BITS)
    opcode.done()
    is_across = is_by_row == (role == "b" or (role == "c" and is_transposed))
    role = {"a": "b", "b": "a"}.get(role, role) if is_transposed else role
    m, n, k = shape
    rows, columns = {"a": (m, k), "b": (n, k), "c": (m, n)}[role]
    first, second, *stride = operands
    address, fragment = (first, second) if stores else (second, first)
    bits = FACTOR_BITS.get(kind, 32)
    if stores:
        slots = _sources(emitter, fragment, kind)
    else:
        slots = emitter.exact_targets(fragment, 8 if bits == 64 else 4)
    corners, pitch = _corners(role, kind, shape)
    if len(slots) % len(corners) or (is_across and bits < 8):
        raise opcode.unsupported()
    step = emitter.exact_source(stride[0] if stride else rows if is_across else columns, "u32")
    arguments: list[Argument] = site(emitter, space, address, writes=stores, wide=True)
    arguments += [int(stores), step, bits, pitch, int(is_across), len(corners)]
    for slot, corner in zip(slots, corners, strict=False):
        arguments += [slot, *corner]
    emitter.emit("ptx_move_fragment", arguments, () if stores else slots)
    for index in range(len(corners), len(slots)):  # A fragment of halves repeats its registers.
        emitter.compute(rule("b32", "a", "b32"), [slots[index]], [slots[index % len(corners)]])


def _move_matrices(emitter: Emitter, opcode: Opcode, operands: Operands) -> None:
    if _shape(opcode) != (8, 8, 0):
        raise opcode.unsupported()
    opcode.one_of(("b16",))
    transposes = opcode.has("trans")
    first, second = operands
    if opcode.name == "movmatrix":
        opcode.done()
        outputs = emitter.exact_targets(first)
        emitter.emit("ptx_transpose", [*outputs, emitter.exact_source(second, "b32")], outputs)
        return
    space, count = take_space(opcode), int(opcode.one_of(("x1", "x2", "x4"))[1])
    opcode.done()
    stores = opcode.name == "stmatrix"
    slots = _sources(emitter, second, "b32") if stores else emitter.exact_targets(first)
    if len(slots) != count:
        raise ValueError(f"it moves {count} registers")
    where = site(emitter, space, first if stores else second, writes=stores, wide=True)
    code = "ptx_store_matrices" if stores else "ptx_load_matrices"
    emitter.emit(code, [*where, int(transposes), count, *slots], () if stores else slots)


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("ldmatrix", "stmatrix", "movmatrix"), _move_matrices),
    "mma": _mma,
    "wmma": _wmma,
}
