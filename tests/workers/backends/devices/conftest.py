import os
import re
import subprocess
import tomllib
from functools import cache

import pytest

from tests.support import REPOSITORY, SUITES, environment, need, write_files
from tests.workers.backends.devices.helpers import KERNELS
from workers.node import describe_node


@cache
def _kinds_of_device(backend):
    return {device.kind for device in describe_node("here", [backend]).devices}


@pytest.fixture
def opencl():
    """The environment of a run that has an OpenCL device."""
    need("opencl")
    if "opencl" not in _kinds_of_device("opencl"):
        pytest.skip("no OpenCL driver is installed")
    return dict(os.environ)


@pytest.fixture
def opencl_copying(opencl):
    """As on a card with memory of its own, whatever the device."""
    return opencl | {"ORCHESTRATE_OPENCL_COPY": "1"}


@pytest.fixture
def gpu():
    if "cuda" not in _kinds_of_device("python"):
        pytest.skip("there is no CUDA GPU")
    return dict(os.environ)


@pytest.fixture
def no_gpu():
    need("cuda")
    return os.environ | {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="session")
def stand_in_folder(tmp_path_factory):
    need("cuda")
    from cuda import pathfinder

    folder = tmp_path_factory.mktemp("stand-in")
    includes = [pathfinder.find_nvidia_header_directory("cudart"), SUITES / "kernels"]
    command = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-pthread"]
    command += ["-Wl,-soname,libcuda.so.1"]
    command += [*(f"-I{path}" for path in includes), KERNELS / "stand_in_driver.cpp"]
    subprocess.run([*command, "-o", folder / "libcuda.so.1"], check=True)
    return folder


@pytest.fixture
def stand_in(stand_in_folder):
    """NVIDIA's real bindings over a driver library of our own. This is not hardware."""
    paths = filter(None, (str(stand_in_folder), os.environ.get("LD_LIBRARY_PATH")))
    return os.environ | {"LD_LIBRARY_PATH": ":".join(paths), "CUDA_VISIBLE_DEVICES": "0"}


@pytest.fixture
def stand_in_unmapped(stand_in):
    """As a GPU without virtual memory management."""
    return stand_in | {"STAND_IN_DRIVER_MAPS": "never"}


@pytest.fixture
def with_plugin(tmp_path_factory):
    """The back end that the manual shows is installed, as a package with an entry point."""
    manual = (REPOSITORY / "docs/backends.md").read_text().partition("## Writing a back end")[2]
    declaration, code, *_ = re.findall(r"```\w+\n(.*?)```", manual, re.DOTALL)
    ((group, points),) = tomllib.loads(declaration)["project"]["entry-points"].items()
    folder = tmp_path_factory.mktemp("site-packages")
    entry_points = [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    files = {
        "list_backend.py": code,
        "list_backend-1.0.dist-info/METADATA": "Name: list-backend\nVersion: 1.0\n",
        "list_backend-1.0.dist-info/entry_points.txt": "\n".join(entry_points),
    }
    write_files(folder, files)
    return environment(folder)


@pytest.fixture
def host():
    return dict(os.environ)
