"""Calling a function of JAX arrays: 64-bit types, random keys, `vjp` and `jit`."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np

from workers.backends.base import Arrays, BuildRequest, ImageCopy, Region
from workers.backends.framework import FrameworkProgram, as_tuple, mixed_seed, require_array
from workers.backends.jax.views import view_into
from workers.model.dtypes import DTYPES, Array
from workers.model.kernel import Step
from workers.model.result import Skipped

COMPILE_EVENTS = "/jax/core/compile/"
NO_DERIVATIVE = re.compile(
    r"Differentiation rule for \S+ not implemented|FFI call to \S+ cannot be differentiated"
    r"|\w+ callbacks do not support JVP|Reverse-mode differentiation does not work for [\w.]+"
    "|an operation that does not support reverse-mode autodiff"
)


class JaxProgram(FrameworkProgram):
    copies = True

    def __init__(self, request: BuildRequest) -> None:
        self._device = _open_device(request)
        # Only where it is needed: it also makes `jnp.zeros(n)` float64, which few expect.
        self._wide = any(DTYPES[name].size == 8 for name in request.variant.dtypes.values())
        super().__init__(request)
        self._jitted: dict[str, Callable[..., Any]] = {}

    def to_device(self, array: Array) -> Any:
        with jax.enable_x64(self._wide):
            # A copy of its own, since JAX may share the memory of what it is given.
            return jax.device_put(array.copy(), self._device).block_until_ready()

    def copy_image(self, array: Array, region: Region) -> ImageCopy:
        image = self.to_device(region.image)
        with jax.enable_x64(self._wide):
            return ImageCopy(view_into(image, region.start, array), lambda: np.asarray(image))

    def to_host(self, array: Any) -> Array:
        require_array(array, jax.Array, "jax.Array")
        return np.asarray(array)

    def call(self, direction: Step, arrays: Arrays, keywords: dict[str, Any]) -> Any:
        return self._launch(direction, lambda entry, given: entry(*given), arrays, keywords, "call")

    def differentiate(
        self, inputs: Arrays, upstream: Arrays, wanted: Sequence[int], keywords: dict[str, Any]
    ) -> Arrays:
        def pull_back(entry: Callable[..., Any], arrays: tuple[Any, Any]) -> Any:
            inputs, upstream = arrays

            def with_gradients(*varied: Any) -> list[Any]:
                chosen = dict(zip(wanted, varied, strict=True))
                outputs = as_tuple(entry(*(chosen.get(i, x) for i, x in enumerate(inputs))))
                return [y for y, dy in zip(outputs, upstream, strict=False) if dy is not None]

            _, transposed = jax.vjp(with_gradients, *(inputs[i] for i in wanted))
            return transposed([dy for dy in upstream if dy is not None])

        arrays = (list(inputs), list(upstream))
        with self.differentiating(NO_DERIVATIVE):
            return as_tuple(self._launch("forward", pull_back, arrays, keywords, f"vjp {wanted}"))

    def launch_facts(self, direction: Step, keywords: dict[str, Any]) -> dict[str, Any]:
        facts = super().launch_facts(direction, keywords)
        takes_key = facts["framework_seed"] is not None and "key" in self.parameters[direction]
        return facts | {"takes_key": takes_key, "has_64_bit_tensors": self._wide}

    def _launch(
        self,
        direction: Step,
        use: Callable[[Callable[..., Any], Any], Any],
        arrays: Any,
        keywords: dict[str, Any],
        purpose: str,
    ) -> Any:
        """Runs `use` on the entry. `jit` traces arrays and key; keywords are constants."""
        position, constants = self.split_seed(direction, keywords)

        def function(arrays: Any, traced: dict[str, Any]) -> Any:
            return use(partial(self.entries[direction], **constants, **traced), arrays)

        if self.request.variant.mode == "jit":
            signature = f"{direction} {purpose} {constants}"
            if signature not in self._jitted:
                self._jitted[signature] = jax.jit(function)
            function = self._jitted[signature]
        with jax.enable_x64(self._wide), jax.default_device(self._device), self._compile_hooks():
            takes_key = position is not None and "key" in self.parameters[direction]
            traced = {"key": _key(*position)} if position and takes_key else {}
            with self.waiting_for_gpu():
                return jax.block_until_ready(function(arrays, traced))

    @contextmanager
    def _compile_hooks(self) -> Iterator[None]:
        """Stops the deadline while JAX compiles. A scalar event starts it, a duration ends it."""

        def started(event: str, *_: Any, **__: Any) -> None:
            if event.startswith(COMPILE_EVENTS):
                self.clock.start()

        def ended(event: str, *_: Any, **__: Any) -> None:
            if event.startswith(COMPILE_EVENTS):
                self.clock.stop()

        jax.monitoring.register_scalar_listener(started)
        jax.monitoring.register_event_duration_secs_listener(ended)
        try:
            yield
        finally:
            jax.monitoring.unregister_scalar_listener(started)
            jax.monitoring.unregister_event_duration_listener(ended)


def _key(seed: int, offset: int) -> Any:
    words = np.array(divmod(mixed_seed(seed, offset), 2**32), np.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _open_device(request: BuildRequest) -> Any:
    if request.device.kind != "cuda":
        return jax.devices("cpu")[0]
    try:
        gpus = jax.devices("cuda")
    except (RuntimeError, AssertionError):  # The second, when no platform at all is left.
        raise Skipped(f"JAX {jax.__version__} cannot use this GPU") from None
    # A worker is shown its own GPU alone, which makes that one number 0.
    return gpus[request.device.index if len(gpus) > 1 else 0]
