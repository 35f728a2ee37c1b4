"""Builds a C or C++ kernel with kernel/build.sh, and calls it under QEMU through launcher.c."""

import importlib
import mmap
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

qemu_process = importlib.import_module("qemu_process")
GUARD = 2**24


def load(case: Any, folder: Path) -> Any:
    how, here = case["launches"][0], folder.parent
    subprocess.run(["sh", "-e", "build.sh"], cwd=folder, check=True)
    (here / "caller.c").write_text(how["caller"])
    for name, flags in (("launcher", ["-ldl", "-lm"]), ("caller", ["-shared", "-fPIC"])):
        command = [*how["compiler"], "-x", "c", f"{name}.c", *flags, "-o", f"{name}.out"]
        subprocess.run(command, cwd=here, check=True)
    process = qemu_process.QemuProcess([*how["runner"], here / "launcher.out"], how["vector_bits"])
    caller = process.find(process.load(here / "caller.out"), "call")[0]
    libraries = [process.load(folder / name) for name in case["libraries"]]
    names = (case["renamed"], case["entry"])
    entry = next(filter(None, (process.find(at, n)[0] for at in libraries[::-1] for n in names)))

    def launch(how: Any, arguments: list[Any]) -> None:
        tensors = {each for each in arguments if hasattr(each, "image")}
        copies = {each: share(process, each.image) for each in tensors}
        values = [copies[each][1] + each.start if each in copies else each for each in arguments]
        try:
            process.call(caller, entry, qemu_process.pack(how["kinds"], values))
        except qemu_process.Ended as ended:
            print(f"  the kernel {ended.how}\nFAILED", flush=True)
            os._exit(1)
        for each, (copy, _) in copies.items():
            each.image[:] = copy

    return launch


def share(process: Any, image: Any) -> tuple[Any, int]:
    """A copy of the image between unreadable pages, and its address in the launcher."""
    size = -(-image.size // mmap.PAGESIZE) * mmap.PAGESIZE + 2 * GUARD
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        copy = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)[GUARD:][: image.size]
        copy[:] = image
        return copy, process.map(file.fileno(), size, GUARD) + GUARD
