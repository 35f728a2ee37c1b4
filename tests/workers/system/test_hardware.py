"""The cores, memory, features and cards that a process may use."""

import os

import pytest

from tests.support import write_files
from workers.backends import find_backend, kernel_environment
from workers.model.device import Device
from workers.system import hardware


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/jobs/mine\n",
            "sys/fs/cgroup/jobs/cpu.max": "150000 100000\n",
            "sys/fs/cgroup/jobs/memory.max": "123456\n",
            "sys/fs/cgroup/jobs/mine/cpu.max": "max 100000\n",
            "sys/fs/cgroup/jobs/mine/memory.max": "max\n",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "123456\n",
        },
    ],
    ids=["cgroup v2, limited from above", "cgroup v1, in a container"],
)
def test_control_groups_limit_cores_and_memory(tmp_path, files):
    write_files(tmp_path, files)
    assert (hardware.usable_cores(tmp_path), hardware.usable_memory(tmp_path)) == (1, 123456)


def test_features_have_the_names_that_compilers_use_too(tmp_path):
    cpuinfo = (
        "model name\t: Some   CPU\nflags\t: sse4_2 avx512_bf16 amx_tile\n\nmodel name: Other\n"
    )
    write_files(tmp_path, {"proc/cpuinfo": cpuinfo})
    model, features = hardware.describe_cpu(tmp_path)
    assert model == "Some CPU"
    assert {"sse4.2", "sse4_2", "avx512bf16", "avx512_bf16", "amx-tile"} <= features


@pytest.mark.parametrize(
    ("cpuinfo", "model", "has", "lacks"),
    [
        (
            "Features\t: fp asimd asimddp sve i8mm\nCPU implementer\t: 0x41\nCPU part\t: 0xd40\n",
            "0x41 0xd40",
            {"neon", "dotprod", "sve", "i8mm"},
            "sve2",
        ),
        ("isa\t: rv64imafdcv_zba_zvfh\nuarch\t: spacemit,x60\n", "x60", {"rvv", "zvfh"}, "zbb"),
        ("isa\t: rv64imafdc_zba\nuarch\t: sifive,u74-mc\n", "u74-mc", {"zba"}, "rvv"),
    ],
)
def test_arm_and_riscv_nodes_have_the_features_that_requires_names(
    tmp_path, cpuinfo, model, has, lacks
):
    write_files(tmp_path, {"proc/cpuinfo": cpuinfo})
    named, features = hardware.describe_cpu(tmp_path)
    assert named.endswith(model) and has <= features and lacks not in features


@pytest.mark.parametrize(("visible", "seen"), [("", "1"), ("4,6", "6"), ("GPU-abc", "GPU-abc")])
def test_a_gpu_worker_sees_its_own_card_alone(monkeypatch, visible, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    changed = kernel_environment(find_backend("cuda"), Device("here", "cuda", 1, "card", 1))
    assert (os.environ | changed)["CUDA_VISIBLE_DEVICES"] == seen
