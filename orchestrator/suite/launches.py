"""How each direction of a kernel is called: its entry, arguments and grid."""

import re
from functools import partial
from pathlib import Path

from orchestrator.suite.conditions import checked, default_constants, sample_names, sample_tensor
from orchestrator.suite.draft import Draft
from orchestrator.suite.format import ExpressionForm, LaunchTable
from orchestrator.suite.mistakes import MistakeError, choose
from orchestrator.suite.sources import FileBundle, LocalPath, function_named
from workers.backends.arguments import launch_names
from workers.backends.base import Backend
from workers.model.case import MAX_RANK, Direction
from workers.model.expressions import Names, TensorFacts, Wrapped, parse
from workers.model.function import ITSELF
from workers.model.kernel import Kernel, Launch, Step
from workers.ops.op import Op

MAX_GRID_AXES = 3
ARGUMENT_KINDS = (int, float, TensorFacts, Wrapped, type(None))


def launch_tables(draft: Draft, op: Op, backend: Backend) -> dict[Step, LaunchTable]:
    written: dict[Step, str | LaunchTable | None] = {"forward": draft.table}
    if op.differentiable:
        written["backward"] = draft.table.backward
    elif draft.table.backward is not None and draft.is_own("backward"):
        draft.add(f"{op.name} has no gradient", "backward")
    if "setup" not in backend.unused_keys():
        written["setup"] = draft.table.setup
    return {
        step: LaunchTable(entry=form) if isinstance(form, str) else form
        for step, form in written.items()
        if form is not None
    }


def read_entry(
    draft: Draft,
    direction: Step,
    table: LaunchTable,
    op: Op,
    backend: Backend,
    bundle: FileBundle,
) -> LocalPath | str:
    """The entry: a native kernel's symbol, or an array kernel's `PATH:NAME` or `MODULE:NAME`."""
    keys = (*_keys(direction), "entry")
    entry = (table.entry or op.name).strip()
    if direction != "forward" and table.entry is None:
        job = "computes the gradients" if direction == "backward" else "comes before the launch"
        draft.add(f"it is missing; name the function that {job}", *keys)
    is_array = backend.convention == "array"
    if bundle.entry and direction == "forward":
        if not is_array:
            draft.add(f"the {backend.name} back end cannot build a solution", "backend")
        return bundle.entry
    if entry == ITSELF and is_array:
        return entry
    with draft.at(*keys):
        if is_array and ":" in entry:
            return function_named(bundle.collector, draft.location(*keys).folder, entry)
        is_named = draft.table.source or draft.table.compile_commands
        if not is_named and not draft.broken & {"source", "entry"}:
            other = ', or give an `entry` such as "module:function"'
            draft.add(f"it is missing; name a file{other * is_array}", "source")
        only_python = {path.suffix for path in bundle.sources} == {".py"}
        if only_python and not is_array and "backend" not in draft.broken:
            draft.add(f"the {backend.name} back end cannot build a Python file", "source")
        if is_array and bundle.sources:
            return bundle.collector.add_python(_defining(entry, bundle), f":{entry}")
    return entry


def _defining(entry: str, bundle: FileBundle) -> Path:
    """The source that seems to define `entry`. If none does, the back end will say what does."""
    sources = [path for path in bundle.sources if path.suffix == ".py"]
    if not sources:
        raise MistakeError(f"`{entry}` must be a function in a .py `source`")
    name = re.escape(entry.partition(".")[0]).encode()
    definition = re.compile(rb"^(def |class )?%b\b" % name, re.MULTILINE)
    return next((p for p in sources if definition.search(bundle.collector.files[p])), sources[0])


def read_launch(
    draft: Draft, direction: Step, table: LaunchTable, kernel: Kernel, op: Op, backend: Backend
) -> Launch:
    """Reads one launch. `kernel` must have its entries, buffers, constants and earlier launch."""
    launch = kernel.launch(direction)
    assert launch is not None
    names = _names(kernel, op, direction)
    if backend.convention == "array":  # Its outputs are returned, so they cannot be arguments.
        outputs = () if direction == "setup" else op.read_and_written(direction)[1]
        returned = {*outputs, *(() if direction == "backward" else kernel.buffers)}
        names = {name: value for name, value in names.items() if name not in returned}
    unused = backend.unused_keys()

    def expressions(key: str, kinds: tuple[type, ...]) -> tuple[str, ...] | None:
        written: list[ExpressionForm] | ExpressionForm | None = getattr(table, key)
        if written is None or key in unused:
            return None
        items = written if isinstance(written, list) else [written]
        if key != "args" and len(items) > MAX_GRID_AXES:
            message = f"it has {len(items)} axes; the limit is {MAX_GRID_AXES}"
            draft.add(message, *_keys(direction), key)
        read = partial(_extent if key in ("grid", "block") else checked, names=names, kinds=kinds)
        return draft.each(items, read, *_keys(direction), key)

    args = expressions("args", ARGUMENT_KINDS)
    draft.each(args or (), partial(_check_structs, names, backend), *_keys(direction), "args")
    grid, block, shared = (expressions(key, (int,)) for key in ("grid", "block", "shared_memory"))
    if direction == "setup":  # Its work has another shape, so it takes nothing from the forward.
        if table.returns:
            draft.add("a setup has no output; pass it a buffer to fill", "setup", "returns")
        return Launch(
            launch.entry, args, grid or None, block or None, shared[0] if shared else None
        )
    returns = None
    if table.returns:
        with draft.at(*_keys(direction), "returns"):
            returns = _returned(table.returns, kernel, op, direction, backend)
    is_whole = args is not None and len(args) == len(table.args or ()) and not table.returns
    if is_whole and backend.convention == "native" and "inplace" not in draft.broken:
        with draft.at(*_keys(direction), "args"):
            _check_an_output_is_passed(args or (), kernel, op, direction)
    forward = kernel.forward
    return Launch(
        launch.entry,
        args,
        forward.grid if grid is None else grid or None,
        forward.block if block is None else block or None,
        shared[0] if shared else forward.shared_memory,
        returns,
    )


def _check_structs(names: Names, backend: Backend, text: str) -> None:
    expression = parse(text)
    if expression.wrapper and backend.structs == "none" and backend.name != "unknown":
        raise MistakeError(f"the {backend.name} back end takes no {expression.wrapper}")
    if expression.wrapper and backend.structs == "numbers":
        leaves = (leaf.text for leaf in expression.leaves)
        is_address = (leaf == "null" or isinstance(names.get(leaf), TensorFacts) for leaf in leaves)
        if "pointer(" in text or any(is_address):
            raise MistakeError(
                f"for {backend.name}, a struct holds only numbers, and goes by value"
            )


def _returned(written: str, kernel: Kernel, op: Op, direction: Direction, backend: Backend) -> str:
    if not backend.returnable:
        raise MistakeError(f"the {backend.name} back end has no use for it")
    name = choose(written, op.read_and_written(direction)[1], f"output of {op.name}")
    sizes = next(t.sizes for t in op.parsed.tensors if t.name == op.primal_of.get(name, name))
    if sizes is None or set(sizes) - {"1"}:
        raise MistakeError(f"`{name}` may have more than one element; pass it in `args`")
    if refused := {variant.dtypes[name] for variant in kernel.variants} - {*backend.returnable}:
        known = ", ".join(backend.returnable)
        raise MistakeError(f"`{name}` is {min(refused)}, and a function can return {known}")
    return name


def check_buffers(draft: Draft, kernel: Kernel, op: Op, backend: Backend) -> None:
    names = sample_names(op, default_constants(kernel))
    launches = filter(None, (kernel.forward, kernel.backward, kernel.setup))
    passed = {name for launch in launches for arg in launch.args or () for name in parse(arg).names}
    for name, buffer in kernel.buffers.items():
        check = partial(checked, names=names, kinds=(int,))
        draft.each(buffer.shape, check, "buffers", name, "shape")
    if draft.has_mistakes or backend.convention != "native":
        return
    for name in kernel.buffers.keys() - passed:
        if draft.is_own("buffers", name):
            draft.add(f"the kernel would never get it; name `{name}` in `args`", "buffers", name)


def _extent(written: ExpressionForm, names: Names, kinds: tuple[type, ...]) -> str:
    if isinstance(written, int) and written < 1:
        raise MistakeError(f"it must be at least 1, not {written}")
    return checked(written, names, kinds)


def _keys(direction: Step) -> tuple[str, ...]:
    return () if direction == "forward" else (direction,)


def _names(kernel: Kernel, op: Op, direction: Step) -> Names:
    samples = sample_names(op, default_constants(kernel), elementwise_rank=MAX_RANK)
    samples |= {name: sample_tensor(name, len(b.shape)) for name, b in kernel.buffers.items()}
    return {name: samples.get(name, 0) for name in sorted(launch_names(kernel, op, direction))}


def _check_an_output_is_passed(
    args: tuple[str, ...], kernel: Kernel, op: Op, direction: Direction
) -> None:
    """Requires one output in `args`. A backward kernel often computes only some gradients."""
    passed = {name for arg in args for name in parse(arg).names}
    read, written = op.read_and_written(direction)
    if passed.isdisjoint({*written, *(kernel.memory.inplace.get(name) for name in written)}):
        name = written[0]
        overwritten = f', or declare `inplace = {{ {name} = "{read[0]}" }}`' if read else ""
        raise MistakeError(f"the output `{name}` is not among them; add it{overwritten}")
