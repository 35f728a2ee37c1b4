"""Paddle's static graph: the entry is traced once for each shape, and an executor runs it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import paddle

from workers.backends.base import BuildRequest
from workers.backends.framework import as_tuple, require_array
from workers.backends.paddle.program import PaddleProgram, with_dtype, zero_where_unused
from workers.model.case import Direction
from workers.model.dtypes import DTYPES, Array
from workers.model.result import Skipped


class Graph(NamedTuple):
    signature: str
    program: Any
    outputs: Sequence[Any]
    executor: Any
    scope: Any


class StaticProgram(PaddleProgram):
    """Its arrays stay on the host, since an executor is fed from there."""

    def __init__(self, request: BuildRequest) -> None:
        for name in request.variant.dtypes.values():
            if DTYPES[name].kind == "float" and DTYPES[name].size == 1:
                raise Skipped(f"Paddle's static graph cannot be fed {name}")
        super().__init__(request)
        self._graphs: dict[str, Graph] = {}
        """The latest one for each purpose: the cases of one shape come together."""

    def to_device(self, array: Array) -> Any:
        return array.copy()

    def to_host(self, array: Any) -> Array:
        return np.asarray(array)

    def call(self, direction: Direction, arrays: Sequence[Any], keywords: dict[str, Any]) -> Any:
        keywords = self.seed(direction, keywords)

        def trace(fed: Sequence[Any]) -> Sequence[Any]:
            return self._outputs(direction, fed, keywords)

        return self._run(direction, trace, arrays, keywords)

    def differentiate(
        self,
        inputs: Sequence[Any],
        upstream: Sequence[Any | None],
        wanted: Sequence[int],
        keywords: dict[str, Any],
    ) -> Sequence[Any]:
        keywords = self.seed("forward", keywords)

        def trace(fed: Sequence[Any]) -> Sequence[Any]:
            sources = [fed[position] for position in wanted]
            for source in sources:
                source.stop_gradient = False
            outputs = self._outputs("forward", fed[: len(inputs)], keywords)
            targets = [y for y, dy in zip(outputs, upstream, strict=True) if dy is not None]
            if all(target.stop_gradient for target in targets):
                raise self.no_gradient("autograd does not track what it returns")
            gradients = paddle.static.gradients(targets, sources, list(fed[len(inputs) :]))
            return zero_where_unused(gradients, sources)

        arrays = [*inputs, *(dy for dy in upstream if dy is not None)]
        return self._run("autodiff", trace, arrays, keywords)

    def _outputs(
        self, direction: Direction, fed: Sequence[Any], keywords: dict[str, Any]
    ) -> Sequence[Any]:
        outputs = as_tuple(self.entries[direction](*fed, **keywords))
        for output in outputs:
            require_array(output, paddle.pir.Value, "value of the static graph")
        return outputs

    def _run(
        self,
        purpose: str,
        trace: Callable[[Sequence[Any]], Sequence[Any]],
        arrays: Sequence[Array],
        keywords: dict[str, Any],
    ) -> tuple[Array, ...]:
        signature = f"{[array.shape for array in arrays]} {keywords}"
        feed = {
            f"input_{position}": array.view(np.uint16) if array.dtype.name == "bfloat16" else array
            for position, array in enumerate(arrays)
        }
        with self.launching(), _static_mode():
            graph = self._graphs.get(purpose)
            if graph is None or graph.signature != signature:
                program = paddle.static.Program()
                with paddle.static.program_guard(program, paddle.static.Program()):
                    fed = [paddle.static.data(name, a.shape, a.dtype) for name, a in feed.items()]
                    outputs = trace(fed)
                executor, scope = paddle.static.Executor(self.place), paddle.static.Scope()
                graph = self._graphs[purpose] = Graph(signature, program, outputs, executor, scope)
            fetched = graph.executor.run(
                graph.program, feed=feed, fetch_list=list(graph.outputs), scope=graph.scope
            )
        return tuple(with_dtype(a, y.dtype) for a, y in zip(fetched, graph.outputs, strict=True))


@contextmanager
def _static_mode() -> Iterator[None]:
    paddle.enable_static()
    try:
        yield
    finally:
        paddle.disable_static()
