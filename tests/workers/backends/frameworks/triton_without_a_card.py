"""Takes the GPU's path through Triton on CPU tensors: a real compilation, and a launch of ours."""

import json
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import orchestrator
from workers.backends.triton.program import TritonProgram
from workers.model.watchdog import Watchdog


def launcher(*arguments):
    x, y = (each for each in arguments if torch.is_tensor(each))
    with torch._C.DisableTorchFunction():
        torch.neg(x, out=y)


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda *_: launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**16},
            load_binary=lambda *_: (None, 0, 0, 0, 1024)[: 4 if triton.__version__ < "3.4" else 5],
        ),
    )
)
TritonProgram.interpreted = property(lambda self: False, lambda self, value: None)
extensions, stopped = [], set()
Watchdog.extend = lambda self, seconds: extensions.append(seconds)
make_ir = ASTSource.make_ir
ASTSource.make_ir = lambda *args: stopped.add(sum(extensions) > 100) or make_ir(*args)


@triton.jit
def kernel(x, y, CHOICE: tl.constexpr):
    tl.store(y, -tl.load(x))


def constexprs(x):
    y = torch.empty_like(x)
    for choice in (tl.exp, (tl.float32, tl.float16)):
        kernel[(1,)](x, y, choice)
    return y


def precompiled(x):
    y = torch.empty_like(x)
    kernel.warmup(x, y, tl.exp, grid=(1,))[(1, 1, 1)](x, y, tl.exp)
    return y


def only_compiles(x):
    kernel.warmup(x, x, tl.exp, grid=(1,))
    return -x


def discards(x):
    precompiled(x)
    return -x


ends = {}
for wrapper in (constexprs, precompiled, only_compiles, discards):
    one = {"shapes": [[4]], "inputs": ["normal"], "layouts": ["contiguous"]}
    try:
        results = orchestrator.check(
            wrapper, op="neg", backend="triton", directions=["forward"], **one
        )
    except orchestrator.CheckFailed as failure:
        results = failure.results
    (result,) = results
    ends[wrapper.__name__] = [result.status, result.launches]
print(json.dumps(ends | {"deadline stopped while compiling": list(stopped)}))
