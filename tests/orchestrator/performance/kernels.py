"""A kernel whose speed and faults a test chooses, with gaps that no load on the machine closes."""

import json

from tests.support import orchestrate, write_files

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


def write_suite(folder, *kernels):
    """Each kernel is its own keys, as TOML."""
    shared = 'op = "relu6"\nsource = "relu6.c"\nshapes = [[4096]]'
    tables = "".join(f"[[kernel]]\n{keys}\n" for keys in kernels)
    write_files(folder, {"relu6.c": RELU6, "suite.toml": f"[defaults]\n{shared}\n{tables}"})


def command(folder, name, *flags):
    report = folder / "results.jsonl"
    report.unlink(missing_ok=True)
    finished = orchestrate(folder, name, "suite.toml", "--jsonl", report, *QUICKLY, *flags)
    if report.exists():
        finished.results = [json.loads(line) for line in report.read_text().splitlines()]
    return finished


def winners(folder):
    return json.loads((folder / "tuned.json").read_text())["winners"]
