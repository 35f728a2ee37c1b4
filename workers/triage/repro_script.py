"""Reproduces one case of one kernel: `python repro.py`.

case.json says how the kernel is called, and launcher.py calls it. Its sources are in kernel/: edit
them and run this again. NAME.npy is an input. An output is right where it is within
NAME.allowed.npy of NAME.expected.npy, and is saved as NAME.got.npy. A quantised output is
held to NAME.values.npy by the code in quantised_formats/.

Exit status: 1 if the kernel is wrong, 0 if it is right, 3 if this script cannot tell.
"""

import ctypes
import importlib
import importlib.util
import json
import mmap
import os
import pickle
import sys
from functools import partial, reduce
from importlib import machinery
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
GUARD = 2**24
SPARSE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
SHOWN = 8
IMPORTED: dict[str, Any] = {}
GUARD_SIDES = {
    "padded": "with canaries around each tensor",
    "end": "with an unreadable page after each tensor",
    "start": "with an unreadable page before each tensor",
}


def numpy_dtype(name: str) -> Any:
    return np.dtype(
        getattr(np if hasattr(np, name) else importlib.import_module("ml_dtypes"), name)
    )


class SavedTensor:
    """A tensor between guard pages: `array` lies `start` bytes into `image`, among canaries."""

    def __init__(self, name: str, placement: dict[str, Any]) -> None:
        size = -(-placement["bytes"] // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * GUARD, SPARSE), np.uint8)
        for guard in (memory[:GUARD], memory[-GUARD:]):
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), GUARD, 0)
        self.name, self.start, self.canary = name, placement["start"], placement["canary"]
        self.address = memory.ctypes.data + GUARD + self.start
        self.image = memory[GUARD : GUARD + placement["bytes"]]
        self.used = self.image
        if "windows" in placement:  # Its parts lie gigabytes apart, and the gaps take no memory.
            self.used = np.ndarray(dtype=np.uint8, buffer=self.image, **placement["windows"])
        self.used.fill(self.canary)
        dtype, shape = numpy_dtype(placement["dtype"]), placement["shape"]
        self.array = np.ndarray(shape, dtype, self.image, self.start, placement["strides"])
        self.given = None if "fill" in placement else np.load(HERE / f"{name}.npy").view(dtype)
        if self.given is None:
            self.fill(placement["fill"])
        else:
            self.array[...] = self.given.reshape(shape)

    def fill(self, byte: int) -> None:
        size = self.array.itemsize
        self.array.view(f"u{size}").fill(int.from_bytes(bytes([byte]) * size, "little"))

    def faults(self, writable: bool) -> list[str]:
        found = []
        if self.given is not None and not writable and self.given.tobytes() != self.array.tobytes():
            found.append(f"the kernel changed its input {self.name}")
        self.fill(self.canary)
        if touched := np.count_nonzero(self.used != self.canary):
            found.append(f"the kernel wrote {touched} bytes outside {self.name}")
        return found


def import_entry(entry: str, modules: Any) -> Any:
    origin, _, name = entry.rpartition(":")
    if origin not in IMPORTED:  # A setup may leave state in the module that it shares.
        IMPORTED[origin] = import_origin(origin, modules)
    return reduce(getattr, name.split("."), IMPORTED[origin])


def import_origin(origin: str, modules: Any) -> Any:
    """Imports as the run did: its own modules come first, but for those under `installed`."""
    if not modules:
        return importlib.import_module(origin)

    class Finder(machinery.FileFinder):
        def find_spec(self, name: str, target: Any = None) -> Any:
            return None if name in modules["installed"] else super().find_spec(name, target)

    loaders = [
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    ]
    path = HERE / "kernel" / origin
    base, in_package, inner = origin.rpartition("/./")
    for folder in map(str, [path.parent, *([HERE / "kernel" / base] if in_package else [])]):
        sys.path_importer_cache[folder] = Finder(folder, *loaders)
        sys.path.insert(0, folder)
    for taken in [each for each in sys.modules if each.partition(".")[0] in modules["own"]]:
        del sys.modules[taken]
    top, parts = "_kernel", []
    if in_package:
        package, *parts = Path(inner).with_suffix("").parts
        path = HERE / "kernel" / base / package / "__init__.py"
        top = package if package in modules["own"] else top
    spec: Any = importlib.util.spec_from_file_location(top, path)
    sys.modules[top] = importlib.util.module_from_spec(spec)
    if path.exists():
        spec.loader.exec_module(sys.modules[top])
    return importlib.import_module(".".join([top, *parts]).removesuffix(".__init__"))


def argument(described: Any, tensors: dict[str, Any]) -> Any:
    if not isinstance(described, dict):
        return described
    if "tensor" in described:
        return tensors[described["tensor"]]
    return np.dtype(described["type"]).type(described["value"])


def call_native_kernel(function: Any, how: Any, tensors: dict[str, Any], structs: Any) -> None:
    if "nesting" in how:  # Launchers put the flat arguments into structs with this.
        how["nest"] = partial(structs.nest, how["nesting"])
    function(how, [argument(each, tensors) for each in how["arguments"]])


def set_up(case: Any, launcher: Any, setup: Any, arrays: dict[str, Any]) -> dict[str, Any]:
    """What an array kernel gets in place of each tensor that its setup takes."""
    arguments = [argument(each, arrays) for each in case["arguments"]]
    returned = launcher.call(case, setup, arguments, case["keywords"])
    names = [each["tensor"] for each in case["arguments"] if isinstance(each, dict)]
    items = returned if isinstance(returned, tuple | list) else [returned]
    if len(names) == 1 and len(items) != 1:
        items = [returned]
    return {} if returned is None else dict(zip(names, items, strict=True))


def call_array_kernel(
    case: Any, launcher: Any, function: Any, setup: Any, tensors: dict[str, SavedTensor]
) -> dict[str, Any]:
    arrays = {name: launcher.to_device(case, tensor.array) for name, tensor in tensors.items()}
    replaced = set_up(case | case["setup"], launcher, setup, arrays) if setup else {}
    arguments = [argument(each, arrays | replaced) for each in case["arguments"]]
    if "wanted" in case:
        inputs, upstream = arguments[: case["inputs"]], arguments[case["inputs"] :]
        returned = launcher.differentiate(
            case, function, inputs, upstream, case["wanted"], case["keywords"]
        )
    else:
        returned = launcher.call(case, function, arguments, case["keywords"])
    if returned is None:
        returned = [arrays[case["inplace"][name]] for name in case["outputs"]]
    items = returned if isinstance(returned, tuple | list) else [returned]
    return dict(zip(case["outputs"], map(launcher.to_host, items), strict=False))


def _is_as_wanted(got: Any, wanted: dict[str, Any]) -> bool:
    return (got.dtype.name, list(got.shape)) == (wanted["dtype"], wanted["shape"])


def wrong_values(name: str, got: Any, wanted: dict[str, Any]) -> list[str]:
    if not _is_as_wanted(got, wanted):
        have = f"{got.dtype.name}{list(got.shape)}"
        return [f"{name} is {have}, not {wanted['dtype']}{wanted['shape']}"]
    got = got if hasattr(np, got.dtype.name) else got.astype(np.float32)
    np.save(HERE / f"{name}.got.npy", got)
    if not (HERE / f"{name}.expected.npy").exists():
        print(f"  {name} is random: mean {got.mean(dtype=float)}, variance {got.var(dtype=float)}")
        return []
    expected, allowed = (np.load(HERE / f"{name}.{kind}.npy") for kind in ("expected", "allowed"))
    error = np.abs(got.astype(np.longdouble) - expected)
    right = (got == expected) | (error <= allowed) | (allowed == np.inf)
    wrong = [tuple(at) for at in np.argwhere(~(right | (np.isnan(got) & np.isnan(expected))))]
    lines = [
        f"{name}{[int(i) for i in at]} is {got[at]!s}, not {expected[at]!s} ± {allowed[at]:.2g}"
        for at in wrong[:SHOWN]
    ]
    return [*lines, f"{len(wrong)} of {got.size} elements of {name} are wrong"] if wrong else []


def wrong_codes(name: str, tensors: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    declaration, judging, tensor, wording = (
        importlib.import_module(f"quantised_formats.{module}")
        for module in ("declaration", "judging", "tensor", "wording")
    )
    fields = [declaration.Field(**each) for each in wanted["format"]["fields"]]
    format = declaration.Format(**wanted["format"] | {"fields": fields})
    values, slack = (np.load(HERE / f"{name}.{kind}.npy") for kind in ("values", "slack"))
    got = tensor.Quantised.unpacked(format, name, tensors, values.shape)
    np.save(HERE / f"{name}.got.npy", got.values)
    judge = judging.Judge(got, values, slack, judging.Conventions(**wanted["conventions"]))
    if (wrong := judge.wrong_field()) is None:
        return []
    return [wording.sentence(judge, name, wrong, at) for at in range(min(SHOWN, wrong.got.size))]


def main() -> int:
    case = json.loads((HERE / "case.json").read_text())
    if case["allocator"] and not os.environ.get("LD_PRELOAD"):  # Only exec changes `malloc`.
        os.execve(sys.executable, sys.orig_argv, os.environ | case["allocator"])
    print(
        f"{case['id']}, seed {case['seed']}\nreported: {case['failure'] or 'no failure'}",
        flush=True,
    )
    os.environ.update(case["environment"])
    np.seterr(all="ignore")
    sys.dont_write_bytecode = True  # It would outlive a quick edit that keeps a file's size.
    sys.path.insert(0, str(HERE))
    launcher = importlib.import_module("launcher")
    calls = (HERE / "call.pickle").exists() and importlib.import_module("calls")
    if quantised := case.get("quantised", {}):
        importlib.import_module("quantised_formats")
    packed = {part for wanted in quantised.values() for part in wanted["tensors"]}
    structs: Any = (HERE / "structs.py").exists() and importlib.import_module("structs")
    sys.path[:] = [entry for entry in sys.path if entry != str(HERE)]
    if is_native := hasattr(launcher, "load"):
        function = launcher.load(case, HERE / "kernel")
    elif calls:  # The kernel is called as its reference is.
        plan = calls.CallPlan(*pickle.loads((HERE / "call.pickle").read_bytes()))
        with calls.seeded(calls.SEED):
            entry = import_entry(case["entry"], case["modules"])
        function = calls.Candidate(lambda dims: entry, lambda dims: plan)
    else:
        function = import_entry(case["entry"], case["modules"])
    setup = None
    if "setup" in case and is_native:
        steps = [launch["setup"] for launch in case["launches"]]
        setup = launcher.load(case | case["setup"] | {"launches": steps}, HERE / "kernel")
    elif "setup" in case:
        setup = import_entry(case["setup"]["entry"], case["setup"]["modules"])
    for launch in case["launches"]:
        print(f"launching {GUARD_SIDES[launch['spot']]}", flush=True)
        tensors = {
            name: SavedTensor(name, placement) for name, placement in launch["tensors"].items()
        }
        if is_native:
            if setup:
                call_native_kernel(setup, launch["setup"], tensors, structs)
            call_native_kernel(function, launch, tensors, structs)
            outputs = {
                name: tensor.array.reshape(wanted["shape"])
                for name, wanted in case["outputs"].items()
                if (tensor := tensors.get(name) or tensors.get(case["inplace"].get(name)))
            }
        else:
            outputs = call_array_kernel(case | launch, launcher, function, setup, tensors)
        faults = []
        for name, got in outputs.items():
            if name not in packed or not _is_as_wanted(got, case["outputs"][name]):
                faults += wrong_values(name, np.array(got), case["outputs"][name])
        for name, wanted in quantised.items() if not faults else ():
            faults += wrong_codes(name, {n: t.array for n, t in tensors.items()} | outputs, wanted)
        for name, tensor in tensors.items():
            faults += tensor.faults(writable=name in case["writable"])
        if faults:
            print(*(f"  {fault}" for fault in faults), "FAILED", sep="\n")
            return 1
    if not case["checks_that_failure"]:
        print("UNDECIDED: the check that failed is not part of this script")
        return 3
    print("PASSED")
    return 0


if __name__ == "__main__":
    # A kernel that calls exit(0) must not look as if it had passed.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
    status = main()
    sys.stdout.flush()
    libc.fflush(None)
    os._exit(status)
