"""A function that a user gives to `op`, written in NumPy or in torch."""

import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from workers.ops.graph.nested import mapped
from workers.system.imports import current_scope

Function = Callable[..., Any]


def in_its_scope(function: Function) -> Function:
    """Wraps a function of the file that is being imported, so that it can import when called."""
    scope = current_scope()

    def call(*arguments: Any, **keywords: Any) -> Any:
        # Warnings, such as for the mean of no elements.
        with scope, warnings.catch_warnings(action="ignore"):
            return function(*arguments, **keywords)

    return call


class UserFunction:
    """Calling it maps wide arrays to arrays. It finds out whether the function wants tensors."""

    def __init__(self, function: Function) -> None:
        self.as_written = in_its_scope(function)
        self.scope = current_scope()
        self._function = function
        self.framework: str | None = None
        """None until a call has succeeded."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        errors = []
        for framework in [self.framework] if self.framework else self._likely_frameworks():
            call = self._on_tensors if framework == "torch" else self._on_arrays
            try:
                returned = call(arguments, keywords)
            except Exception as error:
                errors.append(error)
                continue
            self.framework = framework
            return mapped(_as_array, getattr(sys.modules.get("torch"), "Tensor", ()), returned)
        raise errors[0]

    def _likely_frameworks(self) -> list[str]:
        """torch comes first if the function names it, and neither NumPy nor a conversion."""
        if "torch" not in sys.modules:
            return ["numpy"]
        if not inspect.isfunction(self._function):
            return ["numpy", "torch"]
        used = inspect.getclosurevars(self._function)
        named = [*used.globals.values(), *used.nonlocals.values()]
        homes = [x.__name__ if inspect.ismodule(x) else getattr(x, "__module__", "") for x in named]
        packages = {str(home).partition(".")[0] for home in homes}
        converts = {"from_numpy", "numpy"} & set(self._function.__code__.co_names)
        is_torch = "torch" in packages and "numpy" not in packages and not converts
        return ["torch", "numpy"] if is_torch else ["numpy", "torch"]

    def _on_tensors(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        from workers.ops.graph.aten.memory import to_tensor
        from workers.ops.off_the_gpu import OffTheGpu

        given = mapped(lambda array: to_tensor(array).clone(), np.ndarray, [arguments, keywords])
        with OffTheGpu():
            return self.as_written(*given[0], **given[1])

    def _on_arrays(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """It gets copies, in float64 if it refuses long double as SciPy does."""

        def call(narrow: bool) -> Any:
            def own(array: Any) -> Any:
                return array.astype(
                    np.float64 if narrow and array.dtype.kind == "f" else array.dtype
                )

            given = mapped(own, np.ndarray, [arguments, keywords])
            return self.as_written(*given[0], **given[1])

        try:
            return call(False)
        except TypeError:
            given = (*arguments, *keywords.values())
            if not any(getattr(value, "dtype", None) == np.longdouble for value in given):
                raise
            return call(True)


def _as_array(tensor: Any) -> Any:
    from workers.ops.graph.aten.memory import to_array

    return to_array(tensor)


def require_known(what: str, names: Any, known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{what} names `{name}`; there are {', '.join(known) or 'none'}")


class ByName:
    """A function that takes what its parameters name."""

    def __init__(self, function: Function, what: str, offered: Sequence[str]) -> None:
        self.names = list(inspect.signature(function).parameters)
        require_known(what, self.names, offered)
        self.function = UserFunction(function)

    def __call__(self, known: Mapping[str, Any]) -> Any:
        return self.function(**{name: known[name] for name in self.names})
