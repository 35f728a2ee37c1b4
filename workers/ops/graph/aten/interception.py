"""Follows every ATen op that a function runs, below autograd.

Each op first runs as it is, which settles shapes, dtypes, aliasing and error messages. Its rule
then computes the exact result. An op without a rule is decomposed, or else perturbed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from workers.ops.graph.algebra.bounded import Bounded, exact, jump, model
from workers.ops.graph.algebra.choices import in_doubt, truth
from workers.ops.graph.algebra.moves import perturbed
from workers.ops.graph.aten import elementwise, indexing, layers, reductions  # noqa: F401
from workers.ops.graph.aten.call import EXACT_RULES, RULES, Call
from workers.ops.graph.aten.complex_numbers import in_parts
from workers.ops.graph.aten.decompositions import decomposition_of
from workers.ops.graph.aten.memory import OURS, Memory, to_array, to_tensor
from workers.ops.graph.nested import found, mapped
from workers.ops.graph.refusals import Opaque, UnusableReference

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_UNWRITTEN = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_VALUES_UNUSED = {
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "resize", "set"),
    *("zeros_like", "ones_like", "new_zeros", "new_ones", "zeros", "ones", "eye"),
}
_SUMS = {"add", "sub", "sum", "mm", "bmm", "mv", "dot", "_int_mm"}
"""The ops on integers that a kernel may do in floats, if their result is scaled."""
_TAKE_MASKS = {"index", "nonzero", "masked_select"}


@dataclass(frozen=True, slots=True)
class _Facts:
    name: str
    is_view: bool
    is_random: bool
    writes: bool
    is_composite: bool


@cache
def _facts(op: Any) -> _Facts:
    name = op.overloadpacket.__name__
    name = name.strip("_") if name.startswith("__") else name.removesuffix("_")
    name = name if op.namespace == "aten" else f"{op.namespace}.{name}"
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or name in _VALUES_UNUSED
    is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_known = torch._C._dispatch_has_kernel(op.name())
    is_composite = is_known and has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CPU)
    return _Facts(name, is_view, is_random, op._schema.is_mutable, is_composite)


def _natively(op: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Runs the op, in float32 if the CPU has no kernel for a narrow type."""
    try:
        return op(*arguments, **keywords)
    except RuntimeError as error:
        floats = [t.dtype for t in found(torch.Tensor, arguments) if t.is_floating_point()]
        narrow = next((dtype for dtype in floats if dtype.itemsize < 4), None)
        if narrow is None or "not implemented for" not in str(error) or _facts(op).writes:
            raise
    wide = mapped(lambda t: t.float() if t.dtype == narrow else t, torch.Tensor, arguments)
    result = op(*wide, **keywords)
    return mapped(lambda t: t.to(narrow) if t.is_floating_point() else t, torch.Tensor, result)


@contextmanager
def unobserved() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _has_other_type(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() and tensor.dtype not in OURS)


def _for_each(op: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Runs an op on lists of tensors, as optimisers use them, one tensor at a time."""
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    single = getattr(torch.ops.aten, name)
    results = []
    for position in range(len(arguments[0])):
        given = [each[position] if isinstance(each, list) else each for each in arguments]
        named = {**keywords, "value": given.pop()} if len(given) == 4 else keywords
        results.append(single(*given, **named))
    return None if name.endswith("_") else results


class Interception(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.memory = Memory()
        self._decomposing: set[Any] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it takes an import of seconds.

    def __torch_dispatch__(
        self, op: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            if _facts(op).is_composite:  # Autograd expands these, but not within a decomposition.
                with self:
                    return op._op_dk(_COMPOSITE, *arguments, **keywords or {})
            if _facts(op).is_view:
                return op(*arguments, **keywords or {})
            return self._run(op, arguments, keywords or {})

    def _run(self, op: Any, arguments: Any, keywords: Any) -> Any:
        facts = _facts(op)
        name, memory = facts.name, self.memory
        if facts.is_random:
            raise UnusableReference(
                f"it draws random numbers ({name}), so no kernel can match it. For dropout, call "
                "eval() or set p = 0; pass other random values in as inputs"
            )
        if name == "_local_scalar_dense":
            return self.escaped(arguments[0]).item()
        given = {key: value for key, value in keywords.items() if key != "out"}
        tensors = found(torch.Tensor, [arguments, given])
        if op.namespace == "prims":  # From a decomposition.
            with self:
                return op.impl_aten(*arguments, **keywords)
        if name.startswith("_foreach_"):
            with self:
                return _for_each(op, arguments, keywords)
        if name in ("complex", "polar") or any(each.is_complex() for each in tensors):
            with self:
                return in_parts(op, name, arguments, keywords)
        is_exact = not any(map(memory.has, tensors)) and "out" not in keywords
        if is_exact and name in EXACT_RULES:
            return op(*arguments, **keywords)
        has_rule = name in RULES or name in _UNWRITTEN or not tensors
        is_integer = is_exact and not any(each.is_floating_point() for each in tensors)
        if not has_rule and not is_integer:
            result = self._decomposed(op, arguments, keywords, tensors)
            if result is not NotImplemented:
                return result
        read = {id(tensor): memory.read(tensor) for tensor in tensors}
        if name in _TAKE_MASKS:
            arguments = self._with_possible_members(name, arguments, read)
        is_unordered = name == "topk" and not all(arguments[4:])
        result = _natively(op, arguments[:4] if is_unordered else arguments, keywords)
        outputs = found(torch.Tensor, result)
        if is_unordered:
            model().unordered[tuple(outputs[0].shape)] = arguments[2]
        if (facts.writes and not outputs) or any(map(_has_other_type, [*outputs, *tensors])):
            raise Opaque
        if not outputs:  # Such as `equal`, whose answer Python will branch on.
            model().undecided |= result is not None and any(x.errors for x in read.values())
            return result
        if outputs[0].is_complex():
            if tensors:
                raise Opaque
            return result
        floats = [OURS.get(t.dtype) for t in (outputs[0], *tensors) if t.is_floating_point()]
        if is_integer and not floats and name not in _SUMS and name not in _UNWRITTEN:
            return result
        call = Call(
            op, name, list(result) if isinstance(result, tuple) else outputs, [*floats, None][0]
        )
        operands, named = mapped(lambda t: read[id(t)], torch.Tensor, [arguments, given])
        results: Any
        if name in _UNWRITTEN:
            results = exact(to_array(outputs[0].zero_())).unknown_at(True)
        elif name in RULES:
            results = RULES[name](call, *operands, **named)
        else:
            results = _without_rule(call, operands, named)
        results = [results] if isinstance(results, Bounded) else results
        for tensor, x in zip(call.outputs, results, strict=False):
            if x is not None and tensor is not None:
                self._write(tensor, x, name, not facts.writes)
        for position, x in call.updated.items():
            self._write(arguments[position], x, name, False)
        return result

    def _decomposed(self, op: Any, arguments: Any, keywords: Any, tensors: list[Any]) -> Any:
        decomposition, context = decomposition_of(op, _facts(op).name), model()
        if decomposition is None or op in self._decomposing:
            return NotImplemented
        # torch's decompositions compute in float32, where its kernels may round any step.
        narrow = (OURS[t.dtype] for t in tensors if t.dtype in (torch.float16, torch.bfloat16))
        outside = context.everywhere
        if torch.Tag.pointwise in op.tags or _facts(op).name.endswith("backward"):
            context.everywhere = next(narrow, outside)
        self._decomposing.add(op)
        try:
            with self:
                return decomposition(*arguments, **keywords)
        finally:
            context.everywhere = outside
            self._decomposing.remove(op)

    def _write(self, tensor: Any, x: Bounded, name: str, is_new: bool) -> None:
        dtype = OURS.get(tensor.dtype)
        if dtype and dtype.kind == "float" and name not in EXACT_RULES:
            x = x.rounded(dtype).rounded(model().everywhere) if dtype.size > 1 else x
        self.memory.write(tensor, x, is_new)

    def _with_possible_members(self, name: str, arguments: Any, read: dict[int, Bounded]) -> Any:
        """Makes a mask select all that it may select. The rules mark what is in doubt."""

        def widened(mask: Any) -> Any:
            x = read[id(mask)]
            if x.errors is None or (mask.dtype != torch.bool and name != "nonzero"):
                return mask
            x = truth(x)
            wider = to_tensor(x.value | in_doubt(x))
            read[id(wider)] = Bounded(to_array(wider), x.errors)
            return wider

        start = int(name != "nonzero")
        return [*arguments[:start], *mapped(widened, torch.Tensor, arguments[start:])]

    def read(self, tensor: Any) -> Bounded:
        with unobserved():
            return self.memory.read(tensor).rearranged(np.array)

    def imported(self, x: Bounded) -> Any:
        """A tensor with this value and these errors."""
        with unobserved():
            tensor = to_tensor(x.value).clone()
            self.memory.write(tensor, x, True)
        return tensor

    def gradients(
        self, roots: Sequence[Any], seeds: Sequence[Any], leaves: Sequence[Any]
    ) -> list[Any]:
        # `torch.autograd.grad` would import sympy to compare the shapes, which takes a second.
        found = torch.autograd.graph._engine_run_backward(
            tuple(roots), tuple(seeds), True, False, tuple(leaves), True, accumulate_grad=False
        )
        return [torch.zeros_like(x) if g is None else g for x, g in zip(leaves, found, strict=True)]

    def escaped(self, tensor: Any) -> np.ndarray[Any, Any]:
        """The exact values of a tensor that Python reads, where their errors cannot follow."""
        x, context = self.memory.read(tensor), model()
        if x.errors and x.is_float:
            relative = float(np.max(np.where(x.worst == 0, 0, x.worst / x.abs), initial=0))
            context.undecided |= not math.isfinite(relative)
            context.scalar_error = max(context.scalar_error, relative)
        elif x.errors:
            context.undecided |= bool((x.worst != 0).any())
        return x.value


def _without_rule(call: Call, operands: Any, named: dict[str, Any]) -> list[Bounded]:
    inputs = found(Bounded, [operands, named])
    if call.common and ("dtype" in named or not inputs):
        named = {**named, "dtype": torch.float64}

    def function(*arrays: Any) -> list[Any]:
        remaining = iter(arrays)
        positional, keywords = mapped(lambda x: next(remaining), Bounded, [operands, named])
        try:
            return found(np.ndarray, call.wide(*positional, **keywords))
        except RuntimeError as error:  # It takes no float64.
            raise Opaque from error

    if inputs:
        return perturbed(call.name, function, inputs)
    # A factory, such as linspace: a kernel's values may be as far off as torch's own.
    value = exact(function()[0])
    gap = np.abs(to_array(call.outputs[0]) - value.value)
    if not gap.any():
        return [value]
    reach = 4 * model().compute.unit * value.abs.max()
    return [value.with_errors(jump(np.full(value.shape, reach)))]
