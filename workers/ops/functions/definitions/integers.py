"""Valid values for a definition's integer inputs.

Both harnesses draw integers from -1024 to 1023, which no index survives, so workloads keep indices
and offsets in files. Other shapes need other ones. Their rules come from the constraints, from
those files, from the names that these formats use, and from what the reference refuses.
"""

import ast
import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from workers.model.dtypes import DTYPES, Array
from workers.model.function import ValueRule
from workers.ops.functions.definitions.axes import OFFSETS, Axes, size_of
from workers.ops.functions.definitions.format import Definition
from workers.ops.functions.rules import draw
from workers.ops.signature import ShapeError, Sizes

HARNESS_LIMIT = 1024
INDICES = re.compile(r"ind(ex|ices)|idx|(^|_)ids?($|_)|pos(itions?)?($|_)|table|slot|label|target")
LENGTHS = re.compile(r"len(gth)?s?$")
ACCUMULATES = re.compile(r"index_add|scatter_add|scatter_reduce|accumulate|bincount")
MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "=="}

Samples = Sequence[tuple[Mapping[str, int], Array]]
"""An input's stored values in each workload, after that workload's dims."""


def stated(axes: Axes, name: str) -> Iterator[tuple[str, str, str]]:
    """What constraints say of an input, such as ("[-1]", "==", "total") or ("", "<", "8")."""
    own = re.compile(rf"{re.escape(name)}(\[-1\]|\.sum\(\)|\.m(?:in|ax)\(\)|)")
    for text in axes.on_values:
        plain = re.sub(r"\.item\(\)|\.all\(\)|\b(torch\.all|all|int|float)(?=\()", "", text)
        plain = re.sub(r"\b(?:torch\.)?(sum|min|max)\((\w+)\)", r"\2.\1()", plain)
        for tree in ast.walk(ast.parse(plain, mode="eval")):
            if not isinstance(tree, ast.Compare) or re.search(r"\b(or|not|if|any)\b|[|~]", plain):
                continue
            for op, sides in zip(tree.ops, pairwise([tree.left, *tree.comparators]), strict=True):
                sign = ast.unparse(ast.Compare(ast.Name("a"), [op], [ast.Name("b")]))[2:-2]
                for (one, other), how in ((sides, sign), (sides[::-1], MIRRORED.get(sign))):
                    found, limit = own.fullmatch(ast.unparse(one)), axes.of_dims(other)
                    if found and limit and how in MIRRORED:
                        is_weak = found[1] + how[0] in (".min()<", ".max()>")
                        part = "" if found[1].startswith(".m") else found[1]
                        yield from [] if is_weak else [(part, how, limit)]


class IntegerRules:
    def __init__(self, definition: Definition, axes: Axes) -> None:
        self._definition, self._axes = definition, axes

    def declared(self, name: str, samples: Samples) -> ValueRule:
        """The rule as far as it is known without running the reference.

        One that has neither a `limit` nor a `high` is for `tried` to complete.
        """
        spec, facts = self._definition.inputs[name], list(stated(self._axes, name))
        data = [array for _, array in samples if array.size]
        totals = {part: limit for part, how, limit in facts if how in ("==", "<=")}
        is_list = len(spec.shape or ()) == 1
        are_sorted = all(a[0] == 0 and (np.diff(a) >= 0).all() for a in data if is_list)
        if is_list and ("[-1]" in totals or (OFFSETS.search(name) and are_sorted)):
            least = min((int(np.diff(a).min(initial=1)) for a in data), default=1)
            limit = totals.get("[-1]") or self._total(name, samples)
            return ValueRule("offsets", low=max(least, 0), limit=limit, reaches_size=True)
        if is_list and ".sum()" in totals:
            least = min((int(a.min(initial=1)) for a in data), default=1)
            return ValueRule("counts", low=least, limit=totals[".sum()"], reaches_size=True)
        if spec.dtype == "bool":
            return ValueRule("integers", low=0, high=1)
        rule = ValueRule("integers", low=int(bool(LENGTHS.search(name))))
        is_padded = any(a.min() == -1 for a in data) if data else "-1" in (spec.description or "")
        rule = replace(rule, fill=-1 if is_padded and INDICES.search(name) else None)
        for how, limit in ((how, limit) for part, how, limit in facts if not part):
            if how[0] == "<":
                rule = replace(rule, limit=limit, reaches_size=how == "<=")
            elif how[0] == ">" and limit.isdecimal():
                rule = replace(rule, low=int(limit) + (how == ">"), fill=None)
        if "last_page_len" in name and not rule.limit and (page := self._sized("page_size")):
            return replace(rule, limit=page, reaches_size=True)
        return rule

    def _sized(self, pattern: str) -> str:
        """The size of the first axis with such a name."""
        return next((s for axis, s in self._axes.sizes.items() if re.search(pattern, axis)), "")

    def _total(self, name: str, samples: Samples) -> str:
        """Where offsets end, if no constraint says: at a size that the files bear out."""
        inputs, axes = self._definition.inputs, self._axes
        own = axes.shape_texts(name)[0]
        stem = name.partition("_")[0]
        others = sorted(inputs, key=lambda other: not other.startswith(stem))
        sizes = [size for other in others for size in axes.shape_texts(other)[:1]]
        sizes = [size for size in sizes if own not in (size, f"{size}+1")]
        sizes.sort(key=str.isdecimal)
        ends = [(dims, array[-1]) for dims, array in samples if array.size]
        fitting = (s for s in sizes if all(size_of(s, dims) == end for dims, end in ends))
        return next(fitting, next(iter(sizes), own))

    def tried(
        self,
        name: str,
        rule: ValueRule,
        samples: Samples,
        dims: Mapping[str, int],
        admits: Callable[[int], bool],
    ) -> ValueRule:
        """Completes a rule. `admits` says whether the reference runs with this value throughout."""
        dtype = DTYPES[self._definition.inputs[name].dtype]
        most = int(np.iinfo(dtype.numpy).max)
        by_size: dict[int, list[str]] = {}
        for text in self._limits(name):
            by_size.setdefault(size_of(text, dims), []).append(text)
        steps = sorted({min(size + 1, most) for size in (*by_size, HARNESS_LIMIT)})
        data = np.concatenate([array.reshape(-1) for _, array in samples] or [np.zeros(0, int)])
        if not admits(steps[-1]):
            at = bisect_left(steps, True, key=lambda value: not admits(value))
            tries = range(steps[at] - 2, steps[at] + 1)
            if tries[0] < 0 or not admits(tries[0]):
                tries = range(int(rule.low) + 1, steps[at] + 1)
            first = tries[bisect_left(tries, True, key=lambda value: not admits(value))]
            size = first if first in by_size and not LENGTHS.search(name) else first - 1
            if texts := by_size.get(size):
                limit = texts[0] if len(texts) == 1 else f"min({', '.join(texts)})"
                return replace(rule, limit=limit, reaches_size=size != first)
            return replace(rule, high=first - 1)
        if LENGTHS.search(name) and (longest := self._longest(name)):
            return replace(rule, limit=longest, reaches_size=True)
        words = (word.removesuffix("s") for word in name.split("_") if len(word) > 3)
        named = next(filter(None, (self._sized(f"^(num|n)_{re.escape(w)}s$") for w in words)), "")
        if INDICES.search(name) and named and named not in self._axes.shape_texts(name):
            return replace(rule, limit=named)
        if data.size:
            return replace(
                rule, low=max(int(data.min()), 0 if rule.fill else -most - 1), high=int(data.max())
            )
        high = min(HARNESS_LIMIT - 1, most)
        is_index = dtype.size > 1 and INDICES.search(name)  # Bytes are quantised data.
        is_signed = not (is_index or rule.low) and dtype.kind == "int" and admits(-1)
        least = max(-high - 1, int(np.iinfo(dtype.numpy).min))
        return replace(rule, low=least if is_signed else rule.low, high=high)

    def _limits(self, name: str) -> list[str]:
        """The sizes that an index might have to stay below: axes, and pages times their size."""
        shapes = [self._axes.shape_texts(n) for n in self._definition.inputs if n != name]
        flat = [f"({a})*({b})" for shape in shapes for a, b in pairwise(shape[:2]) if b != "1"]
        return list(dict.fromkeys([*self._axes.sizes.values(), *flat, self._longest(name) or "1"]))

    def _longest(self, name: str) -> str:
        """The room for one sequence: a row of a page table, or an axis of that name."""
        axes, own = self._axes, self._axes.shape_texts(name)
        tables = (axes.shape_texts(other) for other in self._definition.inputs if "table" in other)
        if (page := self._sized("(page|block)_size")) and (table := next(tables, None)):
            return f"({table[-1]})*({page})"
        sizes = (s for axis, s in axes.sizes.items() if re.search("seq|len", axis))
        return next((size for size in sizes if size not in own), "")

    def with_repeats(
        self, name: str, rule: ValueRule, workloads: Sequence[Mapping[str, int]], is_paged: bool
    ) -> ValueRule:
        """Pages and a token's experts are distinct, and so are slots, where a repeat would race."""
        if rule.kind != "integers" or not rule.limit or rule.reaches_size:
            return rule
        definition, axes = self._definition, self._axes
        own = axes.shape_texts(name)
        written = {size for each in definition.outputs for size in axes.shape_texts(each, True)}
        writes = rule.limit in written - set(own) and not rule.limit.isdecimal()
        writes |= any(rule.limit in axes.shape_texts(each, True)[:1] for each in definition.outputs)

        def fits(sizes: Sequence[str]) -> bool:
            counts = ((math.prod(size_of(s, dims) for s in sizes), dims) for dims in workloads)
            return all(count <= size_of(rule.limit, dims) for count, dims in counts)

        if (is_paged or (writes and not ACCUMULATES.search(definition.reference))) and fits(own):
            return replace(rule, distinct="all")
        is_choice = len(own) > 1 and re.search("top_?k|expert", name)
        return replace(rule, distinct="row") if is_choice and fits(own[-1:]) else rule


def draw_integers(
    rule: ValueRule, shape: Sizes, dims: Mapping[str, int], rng: np.random.Generator
) -> Array:
    """Raises `ShapeError` if the shape admits no valid values."""
    if rule.limit:
        rule = replace(rule, high=size_of(rule.limit, dims) - (not rule.reaches_size))
    elif rule.high == math.inf:  # It has not been tried yet.
        rule = replace(rule, high=rule.low, fill=None)
    return np.asarray(draw(rule, shape, {}, rng), np.int64)


def covering(
    queries: Array, rule: ValueRule, dims: Mapping[str, int], rng: np.random.Generator
) -> Array:
    """Offsets of parts no shorter than those of `queries`, as a causal mask needs its keys."""
    spare = size_of(rule.limit, dims) - int(queries[-1])
    if spare < 0:
        raise ShapeError("a sequence would have more queries than keys")
    extra = replace(rule, low=0, high=spare, limit="")
    return np.asarray(queries + draw_integers(extra, queries.shape, dims, rng))
