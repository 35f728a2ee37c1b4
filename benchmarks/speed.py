"""The orchestrator's own speed, beside pytest-xdist and a bare loop. Run it on a quiet machine.

    python benchmarks/speed.py [small] [start] [scaling] [million] [crashes] [sharing]
                               [failures] [changed]

Each figure is the wall time of a whole command, with a warm build cache and every check on.
"""

import argparse
import json
import os
import resource
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

ORCHESTRATE = str(Path(sys.executable).with_name("orchestrate"))
RELU6 = '[[kernel]]\nop = "relu6"\nsource = "relu6.c"\n'
PLAIN = 'inputs = ["normal"]\nlayouts = ["contiguous"]\n'

BASELINE = """
    import ctypes
    import itertools

    import numpy as np
    import pytest

    relu6 = ctypes.CDLL("./relu6.so").relu6
    relu6.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    CASES = list(itertools.product(range(1, 51), range(1, 101), range(10)))


    @pytest.mark.parametrize(("m", "n", "seed"), CASES)
    def test_relu6(m, n, seed):
        x = np.random.default_rng(seed).standard_normal((m, n)).astype(np.float32)
        y = np.empty_like(x)
        relu6(x.ctypes.data, y.ctypes.data, x.size)
        np.testing.assert_allclose(y, np.clip(x, 0, 6), rtol=1e-5)


    if __name__ == "__main__":
        for case in CASES:
            test_relu6(*case)
"""

# With its defaults Ray reaches outside the machine. This start stays on loopback.
BARE_RAY = """
    import ray
    ray._private.node.Node.start_api_server = lambda *_, **__: None
    ray.init(address="local", include_dashboard=False, resources={"TPU": 0})
    ray.shutdown()
"""
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}

RELU6_SOURCE = """
    #include <stdint.h>
    void relu6(const float *x, float *y, int64_t n) {
    #ifdef SLOW
        double chain = n;
        for (int i = 0; i < 2000000; i++) chain = chain * 0.5 + 1;
        volatile double kept = chain;
    #endif
        for (int64_t i = 0; i < n; i++) y[i] = x[i] < 0 ? 0 : x[i] > 6 ? 6 : x[i];
    }
"""


def write(name: str, text: str) -> str:
    Path(name).write_text(textwrap.dedent(text))
    return name


def timed(*command: str, repeats: int = 1, status: int = 0, env: dict | None = None) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
        seconds.append(time.perf_counter() - start)
        if done.returncode != status:
            sys.exit(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return statistics.median(seconds)


def run(suite: str, *flags: str, repeats: int = 1, status: int = 0) -> float:
    timed(ORCHESTRATE, "run", suite, "--no-ray", "--build-only", "--shard", "1/100")
    return timed(ORCHESTRATE, "run", suite, *flags, repeats=repeats, status=status)


def show(what: str, figure: str) -> None:
    print(f"{what:<62}{figure}", flush=True)


def small() -> None:
    suite = write("small.toml", f'{RELU6}{PLAIN}shapes = [["1..50", "1..100"]]\nseeds = 10')
    timed("cc", "-O2", "-shared", "-fPIC", "relu6.c", "-o", "relu6.so")
    test = write("test_baseline.py", BASELINE)
    pytest = (sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider")
    xdist = timed(*pytest, "-n", "2", test)
    show("50,000 small cases: pytest -n 2, allclose", f"{xdist:.1f} s")
    show("50,000 small cases: a bare loop on one core", f"{timed(sys.executable, test):.1f} s")
    for label, flags in (("through Ray", ()), ("--no-ray", ("--no-ray",))):
        ours = run(suite, "-j", "2", *flags)
        show(f"50,000 small cases: {label}", f"{ours:.1f} s, {xdist / ours:.1f} times as fast")


def start() -> None:
    suite = write("one.toml", RELU6)
    show("--help", f"{timed(ORCHESTRATE, '--help', repeats=9):.2f} s")
    local = run(suite, "--effort", "quick", "--no-ray", repeats=9)
    show("one kernel, --no-ray --effort quick", f"{local:.2f} s")
    bare = timed(sys.executable, write("bare.py", BARE_RAY), repeats=3, env=LOOPBACK)
    ours = run(suite, "--effort", "quick", repeats=3)
    show("the same through Ray", f"{ours:.1f} s; a bare Ray start and stop takes {bare:.1f} s")


def scaling() -> None:
    suite = write("heavy.toml", f'{RELU6}{PLAIN}defines = {{ SLOW = 1 }}\nshapes = [["1..2000"]]')
    one, two = (run(suite, "--no-ray", "-j", workers) for workers in "12")
    show("two workers against one, --no-ray", f"{one:.1f} s / {two:.1f} s = {one / two:.2f}")


def million() -> None:
    for seeds in (100, 1000):
        suite = write("many.toml", f'{RELU6}{PLAIN}shapes = [["1..1000"]]\nseeds = {seeds}')
        command = (sys.executable, __file__, "--watch", suite)
        seen = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
        figures = "{seconds:.1f} s; first result after {first:.2f} s; driver {megabytes:.0f} MB"
        show(f"{1000 * seeds:,} cases", figures.format(**seen))


def watch(suite: str) -> None:
    """Runs as the driver, through Ray. The first result is counted from the first worker's job."""
    from orchestrator.events import ResultsArrived, WorkerChanged
    from orchestrator.pools.opening import open_pool
    from orchestrator.reports.terminal import open_terminal_report
    from orchestrator.run.execute import Run
    from orchestrator.run.request import RunRequest

    began, first = time.perf_counter(), {}

    class Clock:
        def handle(self, event: object) -> None:
            if getattr(event, "state", "") != "starting":
                first.setdefault(type(event), time.perf_counter())

    with open_pool(head_start=True) as pool, open_terminal_report() as terminal:
        ended = Run(RunRequest(suites=(suite,))).execute(pool, [Clock(), terminal])
    if ended.status:
        sys.exit(ended.status)
    seen = {
        "seconds": time.perf_counter() - began,
        "first": first[ResultsArrived] - first[WorkerChanged],
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    print(json.dumps(seen))


def crashes() -> None:
    source = write("crash.c", "void relu6(void) { *(volatile int *)0 = 1; }")
    kernel = f'[[kernel]]\nop = "relu6"\nsource = "{source}"\n{PLAIN}shapes = [["1..500"]]'
    seconds = run(write("crash.toml", kernel), "--no-ray", "-j", "1", status=1)
    show("a kernel that crashes on every case, one worker", f"{500 / seconds:.0f} cases a second")


def sharing() -> None:
    kernel = '[[kernel]]\nop = "gelu"\nentry = "twins.py:gelu"\nname = "{}"\ndtypes = "float64"\n'
    write(
        "twins.py",
        """
        from scipy.special import ndtr

        def gelu(x):
            return x * ndtr(x)
        """,
    )
    flags = ("--no-ray", "-j", "1")
    one, five = (
        run(write("twins.toml", "".join(map(kernel.format, range(count)))), *flags, repeats=3)
        for count in (1, 5)
    )
    show("five kernels of one op, one worker", f"{five:.1f} s; one kernel takes {one:.1f} s")


def failures() -> None:
    write("wrong.c", RELU6_SOURCE.replace("x[i] > 6 ? 6 : ", ""))
    defaults = '[defaults]\nop = "relu6"\nsource = "wrong.c"\ninputs = ["wide"]\n'
    defaults += 'layouts = ["contiguous"]\nshapes = [[100], [1000]]\n'
    kernels = "".join(f'[[kernel]]\nname = "wrong{number}"\n' for number in range(1000))
    report = Path("failures.jsonl")
    seconds = run(write("wrong.toml", defaults + kernels), "--no-ray", "--jsonl", report, status=1)
    after = time.time() - report.stat().st_mtime
    show("1,000 failing kernels, --no-ray", f"{seconds:.1f} s, {after:.1f} s after the last case")


def changed() -> None:
    """The first run is the whole of `full`, and takes minutes."""
    from orchestrator.suite.paths import BUNDLED

    suites = Path(shutil.copytree(BUNDLED, "suites"))
    command = ORCHESTRATE, "run", str(suites / "full.toml"), "--changed", "--no-ray"
    timed(*command)
    show("--changed on full, with no edit", f"{timed(*command, repeats=3):.1f} s")
    for name in ("relu6.c", "softmax.c"):
        seconds = []
        for _ in range(3):
            with (suites / "kernels/c" / name).open("a") as source:
                source.write(f"/* {secrets.token_hex(4)} */\n")
            seconds.append(timed(*command))
        show(f"--changed on full, after editing {name}", f"{statistics.median(seconds):.1f} s")


MEASURES = {
    each.__name__: each
    for each in (small, start, scaling, million, crashes, sharing, failures, changed)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="|".join(MEASURES))
    parser.add_argument("--watch", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ.pop("RAY_ADDRESS", None)
    if options.watch:
        return watch(options.watch)
    if unknown := set(options.measures) - MEASURES.keys():
        parser.error(f"there is no measure {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write("relu6.c", RELU6_SOURCE)
        for name in options.measures or MEASURES:
            MEASURES[name]()
    return None


if __name__ == "__main__":
    main()
