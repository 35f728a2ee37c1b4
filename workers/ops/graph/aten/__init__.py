"""The front end for PyTorch. Importing it imports torch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from workers.model.dtypes import FLOAT32, FLOAT64, Array, Dtype
from workers.ops.graph.algebra.bounded import Bounded, exact, model
from workers.ops.graph.aten.interception import Interception, unobserved
from workers.ops.graph.aten.memory import OURS, to_array, to_tensor
from workers.ops.graph.aten.substitutes import SUBSTITUTES
from workers.ops.graph.outcome import admitting
from workers.ops.graph.refusals import Opaque
from workers.ops.off_the_gpu import OffTheGpu

Export = Callable[[Any], Any]
"""Makes what `Tensor.numpy` returns."""

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class _PythonCalls(OffTheGpu):
    """Handles what never reaches the dispatcher, or must not reach it as it is."""

    def __init__(self, interception: Interception, export: Export | None) -> None:
        super().__init__()
        self._interception, self._export = interception, export

    def _exported(self, tensor: Any, may_track: bool) -> Any:
        if self._export and may_track:
            return self._export(tensor)
        if tensor.is_floating_point():
            raise Opaque
        with unobserved():
            return self._interception.escaped(tensor)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function is torch.Tensor.tolist:
            with unobserved():
                return self._interception.escaped(arguments[0]).tolist()
        elif function in (torch.Tensor.numpy, torch.Tensor.__array__):
            return self._exported(arguments[0], function is torch.Tensor.numpy)
        elif function in SUBSTITUTES:
            with unobserved():
                function(*arguments, **keywords)
            if (result := SUBSTITUTES[function](*arguments, **keywords)) is not NotImplemented:
                return result
        elif function in _RECURRENT:  # oneDNN runs a whole layer as one op.
            was, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
            try:
                return function(*arguments, **keywords)
            finally:
                torch.backends.mkldnn.enabled = was
        return super().__torch_function__(function, types, arguments, keywords)


@contextmanager
def intercepting(export: Export | None = None) -> Iterator[Interception]:
    interception = Interception()
    with sdpa_kernel(SDPBackend.MATH), _PythonCalls(interception, export), interception:
        yield interception


def run(
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[Array],
    dtypes: Sequence[Dtype],
    upstream: Sequence[Array | None] | None,
    wanted: Sequence[int],
) -> list[Bounded]:
    """The function's outputs, or with `upstream`, the gradients of the `wanted` inputs."""
    tensors = [to_tensor(x, dtype) for x, dtype in zip(inputs, dtypes, strict=True)]
    for position in wanted if upstream is not None else ():
        tensors[position].requires_grad_()
    with torch.set_grad_enabled(upstream is not None), intercepting() as interception:
        with unobserved():
            for position, x in model().decoded.items():
                interception.memory.write(tensors[position], x, is_new=True)
        with nullcontext() if upstream is None else _saving_narrowly(interception):
            # Clones, since autograd refuses a function that changes a leaf in place.
            results = list(function(*(t.clone() if t.requires_grad else t for t in tensors)))
        if upstream is not None:
            results = _gradients(
                interception, results, upstream, [tensors[position] for position in wanted]
            )
    return [_result(interception, each) for each in results]


def run_plainly(
    function: Callable[..., Sequence[Any]], dtypes: Sequence[Dtype], *arrays: Array
) -> list[Array]:
    """Runs the function in the widest float type that it takes."""

    def attempt(wide: Dtype | None) -> list[Array]:
        types = [
            (wide or each) if each.kind == "float" and each.size > 1 else each for each in dtypes
        ]
        with torch.no_grad(), OffTheGpu():
            results = function(*map(to_tensor, arrays, types))
        return [to_array(torch.as_tensor(each)) for each in results]

    for wide in (FLOAT64, FLOAT32):
        with suppress(RuntimeError, TypeError):
            return attempt(wide)
    return attempt(None)


def run_as_given(
    function: Callable[..., Sequence[Any]], dtypes: Sequence[Dtype], arrays: Sequence[Array]
) -> list[Any]:
    """The function's own tensors, in the kernel's dtypes."""
    with torch.no_grad(), OffTheGpu():
        return list(function(*map(to_tensor, arrays, dtypes)))


def with_spacing(tensor: Any) -> tuple[Array, float]:
    return to_array(tensor), 2 * OURS[tensor.dtype].unit


def _saving_narrowly(interception: Interception) -> Any:
    """A 16-bit kernel may save in its storage type whatever the backward pass needs."""
    storage = model().storage

    def saved(tensor: Any) -> Any:
        if tensor.dtype != torch.float32 or not interception.memory.has(tensor):
            return tensor
        with unobserved():
            x, copy = interception.memory.read(tensor), tensor.detach().clone()
            interception.memory.write(copy, x.rounded(storage), True)
        return copy

    if storage is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), saved)


def _gradients(
    interception: Interception,
    outputs: Sequence[Any],
    upstream: Sequence[Any],
    leaves: Sequence[Any],
) -> list[Any]:
    with unobserved():
        pairs = [
            (output, to_tensor(given, OURS[output.dtype]).reshape(output.shape))
            for output, given in zip(outputs, upstream, strict=True)
            if given is not None and output.requires_grad
        ]
    if not pairs:
        return [torch.zeros_like(leaf) for leaf in leaves]
    model().backward = True
    roots, seeds = zip(*pairs, strict=True)
    return interception.gradients(roots, seeds, leaves)


def _result(interception: Interception, tensor: Any) -> Bounded:
    if not isinstance(tensor, torch.Tensor):
        return exact(tensor)
    x = interception.memory.read(tensor)
    return admitting(x, to_array(tensor)) if x.is_float else x
