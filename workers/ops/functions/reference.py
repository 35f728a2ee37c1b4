"""A user's reference and its example, loaded, and callable at other sizes.

Each format of problem is a `Reference`: a set of sizes that may vary, and a `Call` for each setting
of them. Everything else is the same for all formats.
"""

import inspect
import math
import re
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from keyword import iskeyword
from typing import Any

import numpy as np

from workers.model.dtypes import Array
from workers.model.expressions import CONSTANTS
from workers.model.function import Framework, FunctionSource, ValueRule
from workers.ops.functions import calls
from workers.ops.functions.rules import draw
from workers.ops.functions.tensors import (
    BadReference,
    dtype_name,
    from_numpy,
    is_float,
    is_tensor,
    to_numpy,
)
from workers.ops.functions.work import WorkCounter
from workers.ops.op import Draw
from workers.system.imports import find_object, scope_of

RESERVED = {"compute", "operands", "dtypes", "saturates", "flushes", *CONSTANTS}
"""Names that mean something else beside a case's tensors."""
STATISTICS = ("running_mean", "running_var")

Variables = Mapping[str, int]


def new_name(wanted: str, taken: Collection[str]) -> str:
    """An identifier like `wanted` that is not taken."""
    name = re.sub(r"\W+", "_", wanted, flags=re.ASCII).strip("_") or "x"
    name = f"x{name}" if name[0].isdigit() else name
    while name in taken or name in RESERVED or iskeyword(name):
        name += "_"
    return name


class Call:
    """A function or a module with its arguments, whose tensors and numbers have names."""

    def __init__(self, function: Any, arguments: Any, init: Sequence[Any] = ()) -> None:
        self.function, self.init = function, init
        self.global_sizes: dict[str, tuple[int, int]] = {}
        self.tensors: dict[str, Any] = {}
        self.scalars: dict[str, Any] = {}
        is_sequence = isinstance(arguments, list | tuple)
        kwargs = arguments if isinstance(arguments, Mapping) else {}
        args = arguments if is_sequence else [] if kwargs else [arguments]
        self.template = (
            [self._slots(*pair) for pair in zip(_names(function, len(args)), args, strict=True)],
            {name: self._slots(name, value) for name, value in kwargs.items()},
        )
        self.keys: dict[str, str] = {}
        """For each tensor that is the module's own, its key there."""
        self.swap = calls.StateSwap(function) if calls.is_module(function) else None
        for key, tensor in calls.state_of(function).items() if self.swap else ():
            if self.swap and (key not in self.swap.buffers or key.endswith(STATISTICS)):
                name = new_name(key, {*self.tensors, *self.scalars})
                self.keys[name], self.tensors[name] = key, tensor.detach()
        if not self.tensors:
            raise BadReference("the example has no torch tensor and no NumPy array")

    def _slots(self, parameter: str, argument: Any) -> Any:
        def slot(place: str, leaf: Any) -> Any:
            is_number = isinstance(leaf, bool | int | float) and math.isfinite(leaf)
            if not is_tensor(leaf) and not is_number:
                return leaf
            name = new_name(parameter + place, {*self.tensors, *self.scalars})
            (self.scalars if is_number else self.tensors)[name] = leaf
            return calls.SLOT + name

        return calls.mapped(argument, slot)

    @cached_property
    def main(self) -> tuple[str, Any] | None:
        """The first float tensor and its dtype, by which a cast shows."""
        floats = (name for name in (*self.keys, *self.tensors) if is_float(self.tensors[name]))
        return next(((name, self.tensors[name].dtype) for name in floats), None)

    def constants(self, like: Any) -> dict[str, Any]:
        """Copies of the module's tensors that are no inputs, to go with a main input like this."""
        if not self.swap or not set(self.swap.buffers) - set(self.keys.values()):
            return {}
        state = calls.moved_state(self.function, like, self.main and self.main[1])
        return {key: state[key].clone() for key in state if key not in self.keys.values()}

    def run(self, values: Mapping[str, Any], constants: Mapping[str, Any]) -> Any:
        args, kwargs = calls.filled(self.template, {**self.scalars, **values})
        if not self.swap:
            return self.function(*args, **kwargs)
        own = {key: values[name] for name, key in self.keys.items()}
        own |= {key: own[key].clone() for key in own if key.endswith(STATISTICS)}
        with self.swap.using({**constants, **own}):
            return self.function(*args, **kwargs)


def _names(function: Any, count: int) -> list[str]:
    """The names of the first positional parameters."""
    try:
        target = function.forward if calls.is_module(function) else function
        parameters = list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):  # A function written in C has no signature.
        parameters = []
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*named, *(f"x{at}" for at in range(len(named), count))][:count]


class Reference(ABC):
    name: str
    variables: dict[str, int]
    """The sizes that might vary, with their values in the example."""
    followers: Collection[str] = ()
    """Those of them that are no tensor's size, and change only if others need that."""
    names_its_dims = False
    most_work = math.inf
    """Of a real call that must be made."""
    makes_any_size = False
    """Whether the user's own code makes the inputs at every size, and not only the example's."""

    def __init__(self, source: FunctionSource) -> None:
        self.source = source
        self.rules: dict[str, ValueRule] = {}
        texts = source.files.values()
        if any(b"torch" in text for text in texts) and find_spec("torch"):
            import_module("torch")  # So that the import of the user's file is seeded.
        self._may_name_cuda = not texts or any(b"cuda" in text for text in texts)

    @abstractmethod
    def call(self, variables: Variables, on_meta: bool = False) -> Call:
        """The call at these sizes. Only the values of its parameters are meant."""

    @abstractmethod
    def inputs(
        self,
        variables: Variables,
        rng: np.random.Generator,
        on_meta: bool = False,
        limit: float = math.inf,
    ) -> dict[str, Any]:
        """Tensors like the example's, and the numbers that follow sizes. Raises `ShapeError`."""

    def sort_variables(self) -> None:  # noqa: B027
        """Leaves out of `variables` what only running shows to be no size."""

    def example(self, variables: Variables, seed: int, may_repeat: bool) -> dict[str, Any] | None:
        """The tensors that the user's own code makes under a seed, if it has these sizes."""
        return self.inputs(variables, np.random.default_rng(seed))

    def scalars(self, variables: Variables) -> dict[str, Any]:
        """The arguments that follow the sizes."""
        return {}

    def declared(self, variables: Variables) -> list[calls.Declared]:
        """The outputs, if its format declares them."""
        return []

    def case_inputs(self, variables: Variables, request: Draw) -> dict[str, Array] | None:
        """Inputs like the example's, if its format says how to make them. Raises `Skipped`."""
        return None

    @contextmanager
    def running(self, on_meta: bool = False, counter: WorkCounter | None = None) -> Iterator[None]:
        """The setting for all of the user's code."""
        with ExitStack() as stack:
            stack.enter_context(np.errstate(all="ignore"))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            if scope := scope_of(self.source.files, self.source.reference):
                stack.enter_context(scope)
            if torch := sys.modules.get("torch"):
                from workers.ops.functions.torch_counting import Counting, CountingRecurrences
                from workers.ops.off_the_gpu import OffTheGpu

                if on_meta:
                    stack.enter_context(torch.device("meta"))
                if self._may_name_cuda:
                    stack.enter_context(OffTheGpu("meta" if on_meta else "cpu"))
                if counter:
                    stack.enter_context(Counting(counter))
                    stack.enter_context(CountingRecurrences(counter))
            yield


class FunctionReference(Reference):
    """A function or a module, and a function that returns its arguments."""

    def __init__(self, source: FunctionSource) -> None:
        super().__init__(source)
        self.name = new_name(source.reference.rpartition(":")[2].rpartition(".")[2], ())
        with self.running(), calls.seeded(calls.SEED):
            function = self._find(source.reference)
            self._example = self._find(source.example)
            if not callable(function):
                raise BadReference(f"`{self.name}` is a {type(function).__name__}, not a function")
        with self.running(), calls.seeded(calls.SEED):
            self._call = Call(
                function() if calls.makes_callable(function) else function, self._arguments()
            )
        self._free = {n: t for n, t in self._call.tensors.items() if n not in self._call.keys}
        self.variables = {
            _axis(name, at - tensor.ndim): size
            for name, tensor in self._free.items()
            for at, size in enumerate(tensor.shape)
            if size > 1
        }
        numbers = {n: v for n, v in self._call.scalars.items() if type(v) is int and v > 1}
        self.variables |= numbers
        self.followers = list(numbers)

    def _find(self, reference: str) -> Any:
        scope = scope_of(self.source.files, reference)
        try:
            return find_object(scope, reference)
        except AttributeError as error:
            if error.name != reference.rpartition(":")[2]:
                raise
            raise BadReference(f"`{reference.rpartition(':')[0]}` has no `{error.name}`") from None

    def _arguments(self) -> Any:
        example: Callable[[], Any] = self._example
        return example() if callable(example) else example

    def call(self, variables: Variables, on_meta: bool = False) -> Call:
        return self._call

    def scalars(self, variables: Variables) -> dict[str, Any]:
        return {name: variables[name] for name in self.followers if name in variables}

    def example(self, variables: Variables, seed: int, may_repeat: bool) -> dict[str, Any] | None:
        if any(self.variables[name] != size for name, size in variables.items()):
            return None
        with self.running(), calls.seeded(seed):
            made = Call(self._call.function, self._arguments()).tensors
        shapes = [{n: t.shape for n, t in each.items()} for each in (made, self._call.tensors)]
        # An example with a seed of its own gives the same values every time.
        is_new = any(
            to_numpy(made[n]).tobytes() != to_numpy(t).tobytes() for n, t in self._free.items()
        )
        return made if shapes[0] == shapes[1] and (may_repeat or is_new) else None

    def inputs(
        self,
        variables: Variables,
        rng: np.random.Generator,
        on_meta: bool = False,
        limit: float = math.inf,
    ) -> dict[str, Any]:
        shapes = {
            name: tuple(variables.get(_axis(name, at - t.ndim), n) for at, n in enumerate(t.shape))
            for name, t in self._call.tensors.items()
        }
        WorkCounter(limit).foresee(sum(map(math.prod, shapes.values())))
        values = {**self._call.tensors, **self.scalars(variables)}
        for name, like in self._call.tensors.items():
            if on_meta:
                values[name] = like.new_empty(shapes[name], device="meta")
            elif name in self._free:
                drawn = draw(self.rules[name], shapes[name], shapes, rng)
                values[name] = from_numpy(drawn, dtype_name(like), framework_of(self._call))
        return values


def _axis(tensor: str, position: int) -> str:
    return f"{tensor}.{position}"


def framework_of(call: Call) -> Framework:
    return "numpy" if isinstance(next(iter(call.tensors.values())), np.ndarray) else "torch"
