"""A run in the background, and a kernel that holds it at a known point until the test lets go."""

import subprocess
from collections import Counter
from contextlib import contextmanager

import psutil

from tests.suite_files import kernel_table
from tests.support import COMMAND, PATIENCE, Finished, read_results, wait_for, write_files

CASES = 120
GATED_FROM = 41
WRONG_SIZES = (7, 90)

GATED = """
    #include <stdint.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <unistd.h>

    void relu6(const float *x, float *y, int64_t n) {
        const char *node = getenv("NODE") ? getenv("NODE") : "here";
        char mark[4096];
        if (n >= GATED_FROM && access(FOLDER "/gate", F_OK) == 0) {
            snprintf(mark, sizeof mark, FOLDER "/waiting-%s", node);
            fclose(fopen(mark, "w"));
            while (access(FOLDER "/gate", F_OK) == 0) usleep(20000);
        }
        usleep(2000); /* Slow enough that batches stay small, and every worker gets one. */
        FILE *log = fopen(FOLDER "/launches", "a");
        fprintf(log, "%d\\n", (int)n);
        fclose(log);
        for (int64_t i = 0; i < n; i++) y[i] = x[i] < 0 ? 0 : x[i] > 6 ? 6 : x[i];
        if (n == 7 || n == 90) y[0] += 1;
    }
"""
RELU6 = """
    #include <stdint.h>
    void relu6(const DTYPE *x, DTYPE *y, int64_t n) {
        for (int64_t i = 0; i < n; i++) y[i] = x[i] < 0 ? 0 : x[i] > 6 ? 6 : x[i];
        /* FAULT */
    }
"""


def relu6_with(fault=""):
    headers = "".join(f"#include <{name}.h>\n" for name in ("signal", "stdlib", "string", "unistd"))
    return headers + RELU6.replace("/* FAULT */", fault)


def write_gated_suite(folder):
    """`suite.toml`, whose cases from `GATED_FROM` on wait while the file `gate` is there."""
    defines = f'#define FOLDER "{folder}"\n#define GATED_FROM {GATED_FROM}\n'
    suite = kernel_table("gated", "gated.c", range(1, CASES + 1), "timeout = 600")
    write_files(folder, {"gated.c": defines + GATED, "suite.toml": suite})
    (folder / "gate").touch()


QUIET = Counter(
    (f"gated/float32/{n}", "fail" if n in WRONG_SIZES else "pass") for n in range(1, CASES + 1)
)


def outcomes(results):
    return Counter((result["id"], result["status"]) for result in results)


class Running:
    def __init__(self, folder, process):
        self.folder, self.process = folder, process

    @property
    def text(self):
        return (self.folder / "output").read_text()

    def wait_for(self, condition):
        def holds():
            assert self.process.poll() is None, self.text
            return condition()

        return wait_for(holds)

    def wait_at_gate(self, *nodes):
        marks = [self.folder / f"waiting-{node}" for node in nodes or ["here"]]
        self.wait_for(lambda: all(mark.exists() for mark in marks))

    def open_gate(self):
        (self.folder / "gate").unlink(missing_ok=True)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def finish(self):
        self.process.wait(PATIENCE)
        results = read_results(self.folder / "results.jsonl")
        return Finished(self.process.returncode, self.text, results)


@contextmanager
def running(folder, *flags, env=None, **options):
    with (folder / "output").open("w") as output:
        command = [*COMMAND, "run", "suite.toml", "--jsonl", "results.jsonl", *map(str, flags)]
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdout=output, stderr=subprocess.STDOUT, **options
        )
    try:
        yield Running(folder, process)
    finally:
        process.kill()
        process.wait()
