"""The C for one `mma`: an 8 or 16 by 8 tile of a matrix product."""

from functools import cache
from typing import NamedTuple

from workers.ptx.translate.lanewise import register

FACTOR_BITS = {"f16": 16, "bf16": 16, "tf32": 32, "f64": 64, "e4m3": 8, "e5m2": 8}
FACTOR_BITS |= {"s8": 8, "u8": 8, "s4": 4, "u4": 4, "b1": 1}
SUM_TYPES = ("f16", "f32", "f64", "s32")


class Product(NamedTuple):
    """D = A B + C."""

    rows: int
    depth: int
    d: str
    a: str
    b: str
    c: str
    saturates: bool = False
    bit_operation: str | None = None

    @property
    def halves(self) -> int:
        return self.rows // 8

    @property
    def b_registers(self) -> int:
        return self.depth // (4 * per_register(self.b))

    def sum_registers(self, kind: str) -> int:
        return self.halves * (1 if kind == "f16" else 2)

    @property
    def counts(self) -> tuple[int, int, int, int]:
        """How many registers D, A, B and C have."""
        a_registers = self.halves * self.b_registers
        return self.sum_registers(self.d), a_registers, self.b_registers, self.sum_registers(self.c)


def per_register(kind: str) -> int:
    return max(32 // FACTOR_BITS[kind], 1)


def _elements(kind: str, bits: str) -> list[str]:
    """The values in one lane of a register."""
    size = FACTOR_BITS.get(kind, 32)
    if kind == "b1" or kind == "s32":
        return [bits]
    if kind[0] in "su":
        return [
            f"({kind[0]}32)({bits} << {32 - size - at}) >> {32 - size}" for at in range(0, 32, size)
        ]
    if size >= 32:
        return [f"from_{kind}({bits})"]
    return [f"from_{kind}({bits} >> {at} & {(1 << size) - 1})" for at in range(0, 32, size)]


@cache
def quad_product_code(a_by_row: bool, b_by_row: bool, d: str, c: str) -> str:
    """Volta's m8n8k4 in half: four products, each by lanes 4q to 4q + 3 and the four 16 above."""
    counts = [4 if kind == "f16" else 8 for kind in (d, c)]
    lanes = [f"{register(4, index)}[l]" for index in range(sum(counts) + 4)]
    a, b = (
        [value for bits in lanes[counts[0] + at :][:2] for value in _elements("f16", bits)]
        for at in (0, 2)
    )
    addends = [value for bits in lanes[-counts[1] :] for value in _elements(c, bits)]

    def cell(kind: str, i: int) -> str:
        return (
            f"[high + t][{i}]" if kind == "f16" else f"[high + t % 2 + {i & 2}][{i & 5} + (t & 2)]"
        )

    reads = [f"sum[q]{cell(c, i)} = {value};" for i, value in enumerate(addends)]
    for name, values, is_along in (("a", a, a_by_row), ("b", b, not b_by_row)):
        for i, value in enumerate(values):
            reads.append(
                f"{name}[q]{f'[high + t][{i}]' if is_along else f'[high + {i}][t]'} = {value};"
            )
    results = [f"to_{d}(sum[q]{cell(d, i)})" for i in range(8)]
    if d == "f16":
        results = [f"{x} | {y} << 16" for x, y in zip(results[::2], results[1::2], strict=True)]
    writes = (f"{lane} = {result};" for lane, result in zip(lanes, results, strict=False))
    each_lane = "for (int l = 0; l < 32; l++) { int q = l / 4 % 4, t = l % 4, high = l / 16 * 4;"
    return "\n".join(
        [
            "float a[4][8][4], b[4][8][4], sum[4][8][8];",
            f"{each_lane} {' '.join(reads)} }}",
            "quad_products(a, b, sum);",
            f"{each_lane} {' '.join(writes)} }}",
        ]
    )


@cache
def product_code(product: Product) -> str:
    """The step's arguments are the registers of D, A, B and C."""
    number = {"f64": "double", "s32": "s32"}.get(product.d, "float")
    width = 8 if number == "double" else 4
    d_count, a_count, b_count, c_count = product.counts
    lanes = [f"r{index}[l]" for index in range(sum(product.counts))]
    d, a = lanes[:d_count], lanes[d_count:][:a_count]
    b, c = lanes[d_count + a_count :][:b_count], lanes[-c_count:]
    halves, each = product.halves, len(_elements(product.a, ""))
    reads = []
    for index, bits in enumerate(a):
        for e, value in enumerate(_elements(product.a, bits)):
            part = index // halves * each + e
            reads.append(f"a[{32 * (part * halves + index % halves)} + l] = {value};")
    values = [value for bits in b for value in _elements(product.b, bits)]
    reads += [f"b[{32 * part} + l] = {value};" for part, value in enumerate(values)]
    sums = [f"sum[{64 * (i // 2) + i % 2} + 2 * l]" for i in range(2 * halves)]
    addends = [value for bits in c for value in _elements(product.c, bits)]
    if product.saturates:
        starts = ["0"] * len(sums)
        limits = "-0x80000000ll, 0x7fffffff"
        results = [
            f"clamp((s64){x} + (s32){y}, {limits})" for x, y in zip(sums, addends, strict=True)
        ]
    elif product.d == "f16":
        starts = addends
        results = [
            f"to_f16({x}) | to_f16({y}) << 16" for x, y in zip(sums[::2], sums[1::2], strict=True)
        ]
    else:
        starts, results = addends, [x if number == "s32" else f"to_{product.d}({x})" for x in sums]
    firsts = " ".join(f"{x} = {start};" for x, start in zip(sums, starts, strict=True))
    kept = " ".join(f"u{8 * width} v{i} = {result};" for i, result in enumerate(results))
    writes = " ".join(f"{lane} = v{i};" for i, lane in enumerate(d))
    parts = len(values)
    return "\n".join(
        [
            *(f"u{8 * width} *r{i} = {register(width, i)};" for i in range(len(lanes))),
            f"ALIGNED {number} a[{32 * parts * halves}], b[{32 * parts}], sum[128];",
            f"EACH_LANE {{ {' '.join(reads)} }}",
            f"EACH_LANE {{ {firsts} }}",
            f"product_{product.bit_operation or number}({parts}, {halves}, a, b, sum);",
            f"EACH_LANE {{ {kept} {writes} }}",
        ]
    )
