"""Follows values into arrays and tensors that a reference creates.

NumPy asks no argument of `zeros` or `asarray` how to proceed, and torch none of `from_numpy`. While
a reference runs, these functions are therefore wrapped. Other threads get the originals' results.
"""

import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import is_not
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from workers.ops.graph.algebra.bounded import model
from workers.ops.graph.arrays.exponentials import SCIPY_RULES
from workers.ops.graph.arrays.tracked import Tracked, holds_tracked, lift, progress, result

_FACTORIES = ("zeros", "ones", "empty", "full", "arange", "linspace")
_CONVERSIONS = ("array", "asarray", "asanyarray", "ascontiguousarray")
_TO_TORCH = ("from_numpy", "as_tensor", "tensor")
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(str(Path(file).parents[up]) for file, up in ((np.__file__, 0), (__file__, 3))),
)

Wrapper = Callable[[str, Any], Any]

_searched: tuple[tuple[Any, ...], list[ModuleType]] = (), []


def _factory(name: str, original: Any) -> Any:
    def make(*arguments: Any, **keywords: Any) -> Any:
        if progress.get() is None or sys._getframe(1).f_code.co_filename.startswith(_LIBRARIES):
            return original(*arguments, **keywords)
        array = original(*arguments, **keywords)
        return lift(np.zeros_like(array) if name == "empty" else array)

    return make


def _conversion(name: str, original: Any) -> Any:
    def convert(given: Any, dtype: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if type(given) is np.ndarray or not holds_tracked(given):
            return original(given, dtype, *arguments, **keywords)
        shares = isinstance(given, Tracked) and keywords.get("copy", name == "array") is not True
        x = given if shares else lift(given)
        return x if dtype is None or np.dtype(dtype) == x.dtype else x.astype(dtype)

    return convert


def _from_scipy(name: str, original: Any) -> Any:
    def call(x: Any, *arguments: Any, **keywords: Any) -> Any:
        function = SCIPY_RULES[name] if isinstance(x, Tracked) else original
        return function(x, *arguments, **keywords)

    return call


def _with_scipys_names(modules: tuple[Any, ...]) -> list[ModuleType]:
    """The search takes longer than a small case, so it is repeated only for other modules."""
    global _searched
    if len(modules) != len(_searched[0]) or any(map(is_not, modules, _searched[0])):
        plain = (each for each in modules if type(each) is ModuleType)
        _searched = modules, [m for m in plain if not vars(m).keys().isdisjoint(SCIPY_RULES)]
    return _searched[1]


def _scipy_users() -> Iterator[tuple[Any, tuple[str, ...], Wrapper]]:
    """`scipy.special`, and the modules that have imported one of these functions from it."""
    special = sys.modules.get("scipy.special")
    originals = {name: getattr(special, name) for name in SCIPY_RULES} if special else {}
    for module in _with_scipys_names(tuple(sys.modules.values())) if special else ():
        names = tuple(name for name, each in originals.items() if vars(module).get(name) is each)
        yield module, names, _from_scipy


class Bridge:
    """Carries values and gradients to torch and back, for a NumPy reference that calls it."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._torch: Any = None
        self._leaves: list[tuple[Tracked, Any]] = []
        """The arrays that need a gradient, with their tensors."""

    def wrap(self, name: str, original: Any) -> Any:
        def convert(given: Any, *arguments: Any, **keywords: Any) -> Any:
            if not isinstance(given, Tracked):
                return original(given, *arguments, **keywords)
            from workers.ops.graph.aten import intercepting

            self._torch = self._torch or self._stack.enter_context(intercepting(self._export))
            tensor = self._torch.imported(given.x)
            if given.node.needs_gradient:
                self._leaves.append((given.frozen(), tensor.requires_grad_()))
                tensor = tensor.clone()
            return tensor.to(keywords["dtype"]) if keywords.get("dtype") else tensor

        return convert

    def _export(self, tensor: Any) -> Tracked:
        def backward(leaf: Any, g: Tracked) -> Tracked:
            seed = self._torch.imported(g.x).to(tensor.dtype)
            (gradient,) = self._torch.gradients([tensor], [seed], [leaf])
            return result(self._torch.read(gradient), [g], rounds=False)

        x = self._torch.read(tensor)
        # A tensor that was detached before its conversion still depends on the inputs.
        backwards = [
            partial(backward, t) if tensor.requires_grad else None for _, t in self._leaves
        ]
        return result(x, [each for each, _ in self._leaves], backwards, x.value.dtype, rounds=False)

    def tracked(self, returned: Any) -> Tracked:
        is_tensor = self._torch is not None and hasattr(returned, "numpy")
        return lift(returned.numpy() if is_tensor else returned)


@contextmanager
def following_creation() -> Iterator[Bridge]:
    with ExitStack() as stack:
        bridge = Bridge(stack)
        if model().is_catalogue:
            yield bridge
            return
        plans: list[tuple[Any, tuple[str, ...], Wrapper]] = [
            (np, _FACTORIES, _factory),
            (np, _CONVERSIONS, _conversion),
            (sys.modules.get("torch"), _TO_TORCH, bridge.wrap),
            *_scipy_users(),
        ]
        for module, names, wrap in plans:
            for name in names if module else ():
                original = getattr(module, name)
                stack.callback(setattr, module, name, original)
                setattr(module, name, wrap(name, original))
        yield bridge
