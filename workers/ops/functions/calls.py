"""Calls a candidate as its reference is called, given flat tensors, and flattens what it returns.

`repro --save` copies this file, so it imports nothing else of this package.
"""

import copy
import dataclasses
import inspect
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

SLOT = "\0"
"""In a template, a string that starts with this stands for the value of that name."""
DIMS = "<dims>"
"""The keyword under which a `Candidate` gets the case's dims."""
SEED = 42
"""KernelBench's. Modules are imported and made under it, so that equal code gets equal weights."""


class OtherOutputs(TypeError):
    """What a function returns does not have the structure of the reference's result."""


class OwnParameters(Exception):
    """The candidate cannot be given other parameters than those it was made with."""


def mapped(tree: Any, change: Callable[[str, Any], Any], place: str = "") -> Any:
    """A copy of nested containers with each leaf changed. A place reads like `.0.logits`."""
    if isinstance(tree, Mapping):
        return {key: mapped(item, change, f"{place}.{key}") for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [mapped(item, change, f"{place}.{at}") for at, item in enumerate(tree)]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        other = copy.copy(tree)
        for name in (each.name for each in dataclasses.fields(tree)):
            object.__setattr__(other, name, mapped(getattr(tree, name), change, f"{place}.{name}"))
        return other
    return change(place, tree)


def leaves(tree: Any) -> dict[str, Any]:
    """The leaves but None, by place. A lone one has the place "", however it is wrapped."""
    if hasattr(tree, "dtype"):
        return {"": tree}
    found: dict[str, Any] = {}
    mapped(tree, found.setdefault)
    found = {place: leaf for place, leaf in found.items() if leaf is not None}
    return {"": found.popitem()[1]} if len(found) == 1 else found


def filled(template: Any, values: Mapping[str, Any]) -> Any:
    def value(_: str, leaf: Any) -> Any:
        return values[leaf[1:]] if isinstance(leaf, str) and leaf.startswith(SLOT) else leaf

    return mapped(template, value)


def in_order(returned: Any, places: Sequence[str]) -> list[Any]:
    found = leaves(returned)
    if not places:  # It works in place, and may hand back what it changed.
        return []
    if found.keys() != set(places):
        theirs, ours = _outline(list(found)), _outline(places)
        raise OtherOutputs(f"the kernel returns {theirs}, but the reference returns {ours}")
    return [found[place] for place in places]


def _outline(places: Sequence[str]) -> str:
    if len(places) < 2:
        return "one value" if places else "nothing"
    if all(place[1:].isdecimal() for place in places):
        return f"a sequence of {len(places)} values"
    return f"{len(places)} values, at {', '.join(place[1:] for place in places)}"


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators for the block."""
    torch = sys.modules.get("torch")
    before = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    if torch:
        torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        if torch:
            torch.set_rng_state(before[2])


def is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def makes_callable(entry: Any) -> bool:
    """Whether it is a module's class, or a function of no arguments that returns what to call."""
    if isinstance(entry, type):
        return hasattr(entry, "forward") and not hasattr(entry, "backward")
    return inspect.isfunction(entry) and not inspect.signature(entry).parameters


def state_of(module: Any) -> dict[str, Any]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def plain_tensors(module: Any) -> dict[str, Any]:
    """The tensors that it holds as ordinary attributes."""
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, part in module.named_modules()
        for name, value in vars(part).items()
        if sys.modules["torch"].is_tensor(value)
    }


def moved_state(module: Any, like: Any, given_dtype: Any) -> dict[str, Any]:
    """The module's tensors on the device of `like`, and in its dtype if that is a cast one."""
    is_cast = like.is_floating_point() and like.dtype != given_dtype
    return {
        key: tensor.detach().to(
            like.device, like.dtype if is_cast and tensor.is_floating_point() else tensor.dtype
        )
        for key, tensor in state_of(module).items()
    }


class StateSwap:
    """Lends a module other tensors for a call. `functional_call` is too slow to be timed."""

    def __init__(self, module: Any) -> None:
        keys = {id(tensor): key for key, tensor in state_of(module).items()}
        tables = [t for each in module.modules() for t in (each._parameters, each._buffers)]
        self._places = [
            (table, name, own, keys[id(own)])
            for table in tables
            for name, own in table.items()
            if own is not None
        ]
        self.buffers = [key for key, _ in module.named_buffers()]

    @contextmanager
    def using(self, state: Mapping[str, Any]) -> Iterator[None]:
        for table, name, _, key in self._places:
            table[name] = state[key]
        try:
            yield
        finally:
            for table, name, own, _ in self._places:
                table[name] = own


class Declared(NamedTuple):
    """An output, as a definition declares it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    follows: int | None
    """The place among the tensors of an input of the same dtype, with which it is cast."""

    def dtype_with(self, tensors: Sequence[Any]) -> Any:
        if self.follows is None:
            return getattr(sys.modules["torch"], self.dtype)
        return tensors[self.follows].dtype


def as_declared(returned: Any, declared: Sequence[Declared], tensors: Sequence[Any]) -> list[Any]:
    """The outputs of a definition, which may be returned in order or by name, and as numbers."""
    names = [each.name for each in declared]
    if isinstance(returned, Mapping):
        returned = [returned.get(name) for name in names]
    found = returned if isinstance(returned, list | tuple) else [returned]
    found = [each for each in found if each is not None]
    if len(found) != len(names):
        count = _outline([f".{at}" for at in range(len(found))])
        raise OtherOutputs(f"the kernel returns {count}, but the definition has {', '.join(names)}")
    return [
        tensors[0].new_tensor(value, dtype=each.dtype_with(tensors))
        if isinstance(value, bool | int | float)
        else value
        for value, each in zip(found, declared, strict=True)
    ]


def _binds(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # A function written in C++ has no signature.
        pass
    return True


class CallPlan(NamedTuple):
    """How the reference is called at one shape."""

    template: Any
    """The positional and the keyword arguments."""
    inputs: Sequence[str]
    scalars: Mapping[str, Any]
    outputs: Sequence[str]
    """Their places in what is returned."""
    changed: Sequence[str]
    init: Sequence[Any] = ()
    """The arguments of a module's constructor."""
    parameters: Mapping[str, tuple[str, Any]] = {}
    """For each input that is a module's own, its key there and the value it was made with."""
    constants: Sequence[str] = ()
    """The keys of that module's other tensors."""
    main: tuple[str, Any] | None = None
    """The input that shows which dtype a module is cast to, and its dtype in the example."""
    training: bool = True
    declared: Sequence[tuple[Any, ...]] = ()
    """The fields of each `Declared` output of a definition."""
    passes_outputs: bool | None = None
    """Whether those are arguments too. If None, they are if the function needs them."""
    global_sizes: Mapping[str, tuple[int, int]] = {}
    """The sizes that a problem's model reads from its file: as written there, and at this shape."""


class Candidate:
    """A function of flat tensors. `wrap`, such as a compiler, is applied to the user's own."""

    def __init__(
        self,
        entry_for: Callable[[Mapping[str, int]], Any],
        plan_for: Callable[[Mapping[str, int]], CallPlan],
        wrap: Callable[[Any], Any] = lambda function: function,
    ) -> None:
        self._entry_for, self._plan_for, self._wrap = entry_for, plan_for, wrap
        self._instance: _Instance | None = None
        self._sizes_set: set[str] = set()

    def __call__(self, *tensors: Any, **keywords: Any) -> tuple[Any, ...]:
        dims = keywords.pop(DIMS)
        plan = self._plan_for(dims)
        values = dict(zip(plan.inputs, tensors, strict=True))
        values |= {name: keywords.pop(name, value) for name, value in plan.scalars.items()}
        # An instance lasts while its parameters do, so one that keeps its results is found out.
        if not (self._instance and self._instance.suits(plan, values)):
            self._instance = None
            self._set_global_sizes(entry := self._entry_for(dims), plan)
            self._instance = _Instance(entry, plan, values, self._wrap)
        args, kwargs = filled(plan.template, values)
        if plan.declared:
            return tuple(self._instance.call_as_declared(args, keywords, tensors))
        returned = in_order(self._instance.call(args, kwargs | keywords, values), plan.outputs)
        return *(as_tensor(each, tensors[0]) for each in returned), *map(values.get, plan.changed)

    def _set_global_sizes(self, entry: Any, plan: CallPlan) -> None:
        """A candidate that copies such a size from its problem may rely on it as the model does."""
        scope = getattr(getattr(entry, "forward", None), "__globals__", {})
        for name, (written, now) in plan.global_sizes.items() if isinstance(entry, type) else ():
            if name in self._sizes_set or (type(scope.get(name)) is int and scope[name] == written):
                scope[name] = now
                self._sizes_set.add(name)


def as_tensor(value: Any, like: Any) -> Any:
    """A Python number, such as a count, as a scalar of the framework of `like`."""
    if not isinstance(value, bool | int | float | np.generic):
        return value
    return sys.modules["torch"].tensor(value) if hasattr(like, "new_empty") else np.asarray(value)


class _Instance:
    """The candidate at one shape, with one set of parameters."""

    def __init__(
        self, entry: Any, plan: CallPlan, values: Mapping[str, Any], wrap: Callable[[Any], Any]
    ) -> None:
        if makes_callable(entry) and (isinstance(entry, type) or any(plan.template)):
            with seeded(SEED):
                entry = entry(*plan.init)
            if is_module(entry) and not plan.training:
                entry.eval()
        self._plan, self._function = plan, wrap(entry)
        self._passes_outputs = bool(plan.declared) and _passes_outputs(entry, plan)
        self._swap = StateSwap(entry) if is_module(entry) else None
        self._seen = [values[name] for name in plan.parameters]
        self._keys: dict[str, str] = {}
        self._takes_parameters = not self._swap and _takes_more(entry, plan)
        if self._takes_parameters:
            return
        self._copies = [tensor.detach().clone() for tensor in self._seen]
        obstacle = "it is a function that does not take them"
        if self._swap:
            name, dtype = plan.main or (plan.inputs[0], None)
            self._state = moved_state(entry, values[name], dtype)
            self._keys, obstacle = _counterparts(entry, plan)
        self._obstacle = obstacle if plan.parameters else None
        pairs = zip(plan.parameters.values(), self._seen, strict=True)
        self._is_drawn = not all(own.to(given).equal(given) for (_, own), given in pairs)

    def suits(self, plan: CallPlan, values: Mapping[str, Any]) -> bool:
        if plan is not self._plan or self._takes_parameters:
            return plan is self._plan
        given = [values[name] for name in plan.parameters]
        triples = zip(given, self._seen, self._copies, strict=True)
        self._seen = given
        return all(new is old or new.equal(kept) for new, old, kept in triples)

    def call_as_declared(self, args: Any, kwargs: dict[str, Any], tensors: Any) -> list[Any]:
        declared = [Declared(*each) for each in self._plan.declared]
        if not self._passes_outputs:
            return as_declared(self._function(*args, **kwargs), declared, tensors)
        # New memory is poisoned during a launch, so an element that is not written shows.
        outputs = [tensors[0].new_empty(d.shape, dtype=d.dtype_with(tensors)) for d in declared]
        self._function(*args, *outputs, **kwargs)
        return outputs

    def call(self, args: Any, kwargs: dict[str, Any], values: Mapping[str, Any]) -> Any:
        if self._takes_parameters:
            return self._function(*args, *map(values.get, self._plan.parameters), **kwargs)
        if self._obstacle and (self._is_drawn or any(t.requires_grad for t in self._seen)):
            raise OwnParameters(f"the kernel cannot be given other parameters: {self._obstacle}")
        if not self._swap:
            return self._function(*args, **kwargs)
        state = self._state | {
            key: values[name].reshape(self._state[key].shape).contiguous()
            for name, key in self._keys.items()
        }
        # Batch norm updates its statistics, which are no output.
        state |= {key: state[key].clone() for key in self._swap.buffers if "running_" in key}
        with self._swap.using(state):
            return self._function(*args, **kwargs)


def _passes_outputs(function: Any, plan: CallPlan) -> bool:
    count = len(plan.template[0])
    fits = {False: _binds(function, count), True: _binds(function, count + len(plan.declared))}
    if plan.passes_outputs is None:
        return fits[True] and not fits[False]
    if fits[not plan.passes_outputs] and not fits[plan.passes_outputs]:
        takes = "does not take" if plan.passes_outputs else "takes"
        raise OtherOutputs(
            f"the kernel {takes} its outputs as arguments, so its `spec` needs "
            f'"destination_passing_style": {str(not plan.passes_outputs).lower()}'
        )
    return plan.passes_outputs


def _takes_more(function: Any, plan: CallPlan) -> bool:
    """Whether it has room for a module's parameters after the reference's arguments."""
    args, kwargs = plan.template
    try:
        signature = inspect.signature(function)
        signature.bind(*args, *plan.parameters, **kwargs)
    except (TypeError, ValueError):
        return False
    return all(each.kind is not each.VAR_POSITIONAL for each in signature.parameters.values())


def _counterparts(module: Any, plan: CallPlan) -> tuple[dict[str, str], str]:
    """The module's key for each parameter, and why it cannot take other values, if it cannot.

    Names come first. Otherwise both were made under one seed, so equal values identify a pair.
    """
    state, keys = state_of(module), {}
    for name, (key, own) in plan.parameters.items():
        if key in state and state[key].shape == own.shape:
            keys[name] = key
            del state[key]
    for name, (_, own) in plan.parameters.items():
        equal = [] if name in keys else [k for k, t in state.items() if _same_values(t, own)]
        if len(equal) == 1:
            keys[name] = equal[0]
            del state[equal[0]]
    if lacking := [key for name, (key, _) in plan.parameters.items() if name not in keys]:
        return keys, f"it has no counterpart of `{lacking[0]}`"
    state |= plain_tensors(module)
    others = (key for key, tensor in state.items() if key not in plan.constants)
    derived = next((key for key in others if state[key].is_floating_point()), None)
    return keys, f"its `{derived}` may be computed from them" if derived else ""


def _same_values(first: Any, second: Any) -> bool:
    is_alike = first.squeeze().shape == second.squeeze().shape
    return is_alike and bool(first.detach().squeeze().to(second).equal(second.squeeze()))
