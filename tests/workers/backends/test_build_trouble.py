"""A damaged cache, a full disk and a tool that hangs are never a kernel's wrong result."""

import shutil
import subprocess

import psutil
import pytest
from filelock import FileLock

from tests.native_trees import RELU6, mount_namespace
from tests.suite_files import FEW_CASES, write_suite
from tests.support import COMMAND, is_gone, read_results, wait_for, write_files
from workers.backends.build import cache, compiler
from workers.backends.build.cache import STAMP, Inputs, cached_build
from workers.model.result import Failed, MachineError


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_CACHE", str(tmp_path / "cache"))


def product(folder):
    (folder / "product").write_bytes(b"whole")


def replace_with_file(folder):
    shutil.rmtree(folder)
    folder.touch()


DAMAGE = {
    "empty": lambda folder: (folder / "product").write_bytes(b""),
    "one-bit": lambda folder: (folder / "product").write_bytes(b"whold"),
    "removed": lambda folder: (folder / "product").unlink(),
    "source": lambda folder: (folder / "source").write_bytes(b"edit"),
    "half-a-stamp": lambda folder: (folder / STAMP).write_bytes(b'{"own":'),
    "other-stamp": lambda folder: (folder / STAMP).write_bytes(b"{}"),
    "no-folder": replace_with_file,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_built_again(damage):
    DAMAGE[damage](cached_build({"source": b"text"}, [], product))
    folder = cached_build({"source": b"text"}, [], product)
    assert [(folder / name).read_bytes() for name in ("source", "product")] == [b"text", b"whole"]
    assert cached_build({"source": b"text"}, [], lambda _: pytest.fail("built again")) == folder


def test_a_header_that_is_saved_during_a_build_is_read_again(tmp_path):
    (header := tmp_path / "top.h").write_text("6")

    def make(folder):
        shutil.copy(header, folder / "product")
        if header.read_text() == "6":
            subprocess.run(["sh", "-c", f"sleep 0.02; printf 7 > {header}"], check=True)
        return Inputs([str(header)])

    assert (cached_build({}, [], make) / "product").read_text() == "7"


def test_a_lock_that_is_never_released_is_the_machines_trouble(monkeypatch):
    folder = cached_build({}, [], product)
    shutil.rmtree(folder)
    monkeypatch.setattr(cache, "LOCK_SECONDS", 0.1)
    with FileLock(folder.with_suffix(".lock")), pytest.raises(MachineError, match="been locked"):
        cached_build({}, [], product)


def test_a_tool_that_hangs_is_killed_with_its_children(tmp_path):
    with pytest.raises(Failed, match="`sh` does not end within 1 s"):
        compiler.run(["sh", "-c", "sleep 600 & echo $! > pid; wait"], tmp_path, 1)
    pid = int((tmp_path / "pid").read_text())
    wait_for(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)))


def test_a_server_that_a_launcher_leaves_is_not_waited_for():
    status, said = compiler.run(["sh", "-c", "sleep 600 & echo $!"])
    psutil.Process(int(said)).kill()
    assert status == 0


@pytest.mark.parametrize("variable", ["ORCHESTRATE_CACHE", "TMPDIR"])
def test_a_disk_that_fills_during_a_compilation_blames_no_kernel(tmp_path, variable):
    script = f"""
        mkdir disk; mount -t tmpfs -o size=1m none disk; export {variable}=$PWD/disk
        "$@" --baseline known --jsonl full.jsonl; echo "first $?"
        mount -o remount,size=64m disk
        "$@" --resume --jsonl freed.jsonl; echo "second $?"
    """
    large = '__asm__(".data\\n.fill 2000000, 1, 1\\n.text");'
    if variable == "TMPDIR":  # The assembler's input is the temporary file.
        large = f'const char *large = "{"x" * 2_000_000}";'
    write_files(tmp_path, {"k.c": f"#define TOP 6\n{RELU6}\n{large}\n", "known": "k/*\n"})
    write_suite(tmp_path, {"k": {"source": "k.c", **FEW_CASES}})
    command = [*mount_namespace(), "sh", "-c", script, "sh", *COMMAND, "run", "--no-ray", "-j1"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "first 3" in said.stdout, said
    assert f"({variable} moves it): No space left on device" in said.stdout + said.stderr
    assert read_results(tmp_path / "full.jsonl") == []
    assert [each["status"] for each in read_results(tmp_path / "freed.jsonl")] == ["pass"] * 3
