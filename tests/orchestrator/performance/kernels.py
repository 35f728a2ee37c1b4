"""A kernel whose speed and faults a test chooses, with gaps that no load on the machine closes."""

import json

from orchestrator.events import Timed
from orchestrator.store import Store
from orchestrator.suite import load_suites
from tests.support import with_results, write_files

RELU6 = """
    #include <stdint.h>
    #include <stdlib.h>
    #include <unistd.h>

    #define right 1
    #define drops_tail 2
    #define crashes 3
    #define hangs 4
    #define does_not_build 5
    #define wrong 6

    void relu6(const DTYPE *x, DTYPE *y, int64_t n) {
    #if KIND == does_not_build
        no_such_thing;
    #endif
        if (KIND == crashes) abort();
        while (KIND == hangs) pause();
        if (n == 4096 && KIND == right) usleep(DELAY);
        if (KIND == drops_tail) n -= n % 8;
        for (int64_t i = 0; i < n; i++) y[i] = x[i] < 0 ? KIND == wrong : x[i] > 6 ? 6 : x[i];
    }
"""
QUICKLY = ("--no-ray", "-j", "1", "--effort", "quick", "--round-time", "0.02")


def write_timed_suite(folder, *kernels):
    """Each kernel is its own keys, as TOML."""
    shared = 'op = "relu6"\nsource = "relu6.c"\nshapes = [[4096]]'
    tables = "".join(f"[[kernel]]\n{keys}\n" for keys in kernels)
    write_files(folder, {"relu6.c": RELU6, "suite.toml": f"[defaults]\n{shared}\n{tables}"})


def command(folder, name, *flags):
    return with_results(folder, name, "suite.toml", *QUICKLY, *flags)


def timed_events(folder):
    events = Store(folder / ".orchestrate").open().events()
    return [event for event in events if isinstance(event, Timed)]


def winners(folder):
    return json.loads((folder / "tuned.json").read_text())["winners"]


def load_kernel(folder, keys):
    write_timed_suite(folder, keys)
    (kernel,) = load_suites([folder / "suite.toml"])
    return kernel
