"""Triton's own compiler, and wrappers that were written for a GPU, under `--emulate cuda`."""

import pytest

from tests.suite_files import write_suite
from tests.support import need, run_suite, with_results, write_files

pytestmark = pytest.mark.extras

REFERENCE = """
    import torch

    def scaled_tanh(x, scale):
        return torch.tanh(x) * scale

    def inputs():
        return [torch.randn(3, 40), 1.5]
"""
KERNELS = """
    import torch
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice

    DEVICE = triton.runtime.driver.active.get_active_torch_device()
    assert torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)

    @triton.jit
    def kernel(x, dy, y, scale, n, BACKWARD: tl.constexpr, MASKED: tl.constexpr = True):
        i = tl.program_id(0) * 128 + tl.arange(0, 128)
        t = libdevice.tanh((tl.load(x + i, i < n) if MASKED else tl.load(x + i)).to(tl.float32))
        if BACKWARD:
            t = (1 - t * t) * tl.load(dy + i, i < n).to(tl.float32)
        t = tl.inline_asm_elementwise(
            "mul.f32 $0, $1, $2;", "=f,f,f", [t, scale], tl.float32, is_pure=True, pack=1
        )
        tl.store(y + i, t, i < n)

    def launch(x, dy, scale, **more):
        assert x.is_cuda and x.device == DEVICE and x.device.type == "cuda"
        assert torch.cuda.get_device_properties(x.device).multi_processor_count > 1
        y = torch.empty(x.shape, dtype=x.dtype, device=torch.cuda.current_device()).cuda()
        y = torch._C._dynamo.guards._empty_strided_cuda(y.shape, y.stride(), y.dtype)
        with torch.cuda.device(x.device), torch.cuda.stream(torch.cuda.Stream()):
            n = x.numel()
            kernel[(triton.cdiv(n, 128),)](x, dy, y, scale, n, dy is not None, **more)
        torch.cuda.synchronize()
        from torch._C import _cuda_getCurrentRawStream as get_raw_stream
        assert get_raw_stream(0) == torch.cuda.current_stream().cuda_stream
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        state, offset = generator.get_state(), generator.get_offset()
        state.view(torch.int64)[1] += 4
        generator.set_state(state)
        assert generator.get_offset() == offset + 4
        assert generator.initial_seed() == torch.initial_seed()
        return y.to("cuda")

    class ScaledTanh(torch.autograd.Function):
        @staticmethod
        def forward(context, x, scale):
            context.save_for_backward(x)
            context.scale = scale
            return launch(x, None, scale)

        @staticmethod
        def backward(context, dy):
            return launch(*context.saved_tensors, dy.contiguous(), context.scale), None

    def right(x, scale):
        return ScaledTanh.apply(x, scale)

    def hides_a_stray_read(x, scale):
        try:
            return launch(x, None, scale, MASKED=False)
        except Exception:
            return launch(x, None, scale)

    @torch.library.custom_op("tests::scaled_tanh", mutates_args=(), device_types="cuda")
    def only_for_cuda(x: torch.Tensor, scale: float) -> torch.Tensor:
        return launch(x, None, scale)

    def custom_op(x, scale):
        return only_for_cuda(x, scale)

    def falls_back(x, scale):
        return torch.tanh(x) * scale
"""


def test_check_judges_a_wrapper_for_a_gpu_unchanged(tmp_path):
    need("triton")
    write_files(tmp_path, {"reference.py": REFERENCE, "kernel.py": KERNELS})
    names = ("right", "hides_a_stray_read", "custom_op", "falls_back")
    flags = [
        "--emulate",
        "cuda",
        "--dtype",
        "bf16",
        "--tier",
        "example",
        "--effort",
        "quick",
        "-j",
        "1",
    ]
    results = with_results(
        tmp_path,
        *("check", "reference.py:scaled_tanh", *(f"kernel.py:{name}" for name in names)),
        *("--example", "reference.py:inputs", *flags),
    ).by_kernel()
    ends = {(r["direction"], r["status"], r["launches"], r["note"]) for r in results["right"]}
    assert ends == {(each, "pass", 1, "emulated") for each in ("forward", "backward")}, results
    stray = results["hides_a_stray_read"][0]
    assert (stray["check"], stray["cause"]) == ("memory", "out_of_bounds")
    assert "kernel.py:14" in stray["message"]
    assert "`x`" in stray["message"]
    custom = results["custom_op"][0]
    assert (custom["status"], custom["launches"]) == ("pass", 1), custom
    assert results["falls_back"][0]["cause"] == "never_launched"


OTHERS = """
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def subtract(x, y, n, BLOCK: tl.constexpr, HOW: tl.constexpr):
        i = tl.arange(0, BLOCK)
        value = tl.load(x + i, i < n).to(tl.float32)
        if HOW == "mistake":
            value += tl.arange(0, 3)
        tl.store(y + i, tl.load(y + i, i < n).to(tl.float32) - value, i < n)

    def tuned(how="", **keys):
        kernel = triton.autotune([triton.Config({"BLOCK": 64})] * 2, ["n"], **keys)(subtract)

        def neg(x):
            y = torch.zeros_like(x)
            kernel[(1,)](x, y, x.numel(), HOW=how)
            return y

        return neg

    resets, restores = tuned(reset_to_zero=["y"]), tuned(restore_value=["y"])
    forgets, mistake = tuned(), tuned("mistake")
"""


def test_float8_tuning_on_the_callers_tensors_and_a_mistake_in_the_source(tmp_path):
    need("triton")
    write_files(tmp_path, {"k.py": OTHERS})
    kernels = {name: {"entry": name} for name in ("resets", "restores", "forgets", "mistake")}
    kernels["float8"] = {"entry": "resets", "dtypes": ["e4m3", "e5m2"]}
    keys = {"op": "neg", "source": "k.py", "shapes": [[40]], "inputs": ["normal"]}
    keys |= {"layouts": ["contiguous"], "directions": ["forward"], "emulate": "cuda"}
    results = run_suite(tmp_path, write_suite(tmp_path, kernels, **keys), "-j", "1").by_kernel()
    results = {name: [r for r in of if r.get("note") == "emulated"] for name, of in results.items()}
    assert {name: [each["status"] for each in of] for name, of in results.items()} == {
        "resets": ["pass"],
        "restores": ["pass"],
        "forgets": ["fail"],
        "mistake": ["error"],
        "float8": ["pass", "pass"],
    }
    assert {each["device_model"] for each in results["float8"]} == {"emulated sm_89"}
    assert "`reset_to_zero`" in results["forgets"][0]["message"]
    assert "power of 2, at `value += tl.arange(0, 3)`" in results["mistake"][0]["message"]
