"""Ops on complex tensors, written out on their real and imaginary parts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from workers.ops.graph.nested import mapped
from workers.ops.graph.refusals import Opaque

Parts = tuple[Any, Any]

_LINEAR = {
    *("clone", "neg", "cat", "stack", "flip", "roll", "repeat", "index", "index_select", "gather"),
    *("sum", "mean", "cumsum", "slice_backward", "select_backward", "lift_fresh_copy"),
}


def _parts(z: Any) -> Parts:
    if not isinstance(z, torch.Tensor):
        return z.real, z.imag
    if not z.is_complex():
        return z, torch.zeros_like(z)
    if z.is_conj():
        real, imaginary = torch.view_as_real(z.conj()).unbind(-1)
        return real, -imaginary
    real, imaginary = torch.view_as_real(z).unbind(-1)
    return real, imaginary


def _times(a: Any, b: Any) -> Parts:
    (p, q), (r, s) = _parts(a), _parts(b)
    return p * r - q * s, p * s + q * r


def _polar(size: Any, angle: Any) -> Parts:
    return size * angle.cos(), size * angle.sin()


_FORMULAS: dict[str, Callable[..., Parts]] = {
    "complex": lambda real, imaginary: (real, imaginary),
    "polar": _polar,
    "mul": _times,
    "add": lambda a, b: (_parts(a)[0] + _parts(b)[0], _parts(a)[1] + _parts(b)[1]),
    "sub": lambda a, b: (_parts(a)[0] - _parts(b)[0], _parts(a)[1] - _parts(b)[1]),
    "sgn": lambda z: (_parts(z)[0] / z.abs(), _parts(z)[1] / z.abs()),
    "exp": lambda z: _polar(_parts(z)[0].exp(), _parts(z)[1]),
    "_conj_physical": lambda z: (_parts(z)[0], -_parts(z)[1]),
}


def in_parts(op: Any, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Runs the op as ops on real tensors. Raises `Opaque` if there is no formula for it."""
    if op._schema.is_mutable:
        raise Opaque
    if name == "abs":
        return torch.hypot(*_parts(*arguments))
    dtype = keywords.get("dtype")
    if name == "_to_copy" and (dtype is None or dtype.is_complex):
        parts = [each.to(dtype.to_real() if dtype else each.dtype) for each in _parts(arguments[0])]
    elif name in _LINEAR and dtype is None:

        def on_part(which: int) -> Any:
            given = mapped(
                lambda t: _parts(t)[which] if t.is_complex() else t, torch.Tensor, arguments
            )
            return op(*given, **keywords)

        parts = [on_part(0), on_part(1)]
    elif name in _FORMULAS and not keywords:
        parts = list(_FORMULAS[name](*arguments))
    else:
        raise Opaque
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(*parts), -1).contiguous())
