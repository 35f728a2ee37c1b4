"""Running the command as a user does."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from workers.backends import find_backend
from workers.model.result import FAILING
from workers.runner.runner import BOUND_TOO_WIDE, NOTHING_TO_JUDGE

UNJUDGED = {NOTHING_TO_JUDGE, BOUND_TOO_WIDE}
REPOSITORY = Path(__file__).parent.parent
SUITES = REPOSITORY / "suites"
COMMAND = [sys.executable, "-P", "-m", "orchestrator"]
PATIENCE = 240
"""Seconds to wait for what must happen, on a loaded machine."""


@dataclass
class Finished:
    status: int
    text: str
    results: list[dict]

    def with_status(self, *statuses):
        return [result for result in self.results if result["status"] in statuses]

    def by_kernel(self):
        """The results of a run that went to its end, as its exit status must show."""
        assert self.results, self.text
        ran = self.statuses & {"pass", "xfail"}
        assert self.status == (1 if self.statuses & FAILING else 0 if ran else 3), self.text
        grouped = {}
        for result in self.results:
            grouped.setdefault(result["kernel"], []).append(result)
        return grouped

    @property
    def not_passed(self):
        """The id and message of each, apart from the cases that have nothing to judge."""
        others = (result for result in self.results if result["status"] != "pass")
        return [(r["id"], r["message"]) for r in others if r["message"] not in UNJUDGED]

    @property
    def statuses(self):
        return {result["status"] for result in self.results}


def write_files(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))


def orchestrate(folder, *arguments, env=None, timeout=600):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=folder,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    return Finished(done.returncode, done.stdout, [])


def output_of(folder, *arguments, **options):
    """What a command prints. It must succeed."""
    finished = orchestrate(folder, *arguments, **options)
    assert finished.status == 0, finished.text
    return finished.text


def read_results(report):
    return list(map(json.loads, report.read_text().splitlines())) if report.exists() else []


def with_results(folder, *arguments, **options):
    """A command that takes `--jsonl`, with the results that it wrote."""
    report = folder / "results.jsonl"
    report.unlink(missing_ok=True)
    finished = orchestrate(folder, *arguments, "--jsonl", report, **options)
    finished.results = read_results(report)
    return finished


def run_suite(folder, suite, *flags, ray=False, **options):
    """With `ray`, every job goes through Ray: the cluster that is named, or else a private one."""
    is_named = "--address" in flags or "RAY_ADDRESS" in (options.get("env") or ())
    pool = ["--no-ray"] if not ray else [] if is_named else ["--address", "local"]
    return with_results(folder, "run", suite, *pool, *flags, **options)


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)
    return value


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def need(backend):
    if missing := find_backend(backend).missing():
        pytest.skip(missing)


def environment(site=None, **variables):
    """This process's environment, with the folder `site` first on Python's path."""
    if site:
        paths = filter(None, (str(site), os.environ.get("PYTHONPATH")))
        variables["PYTHONPATH"] = os.pathsep.join(paths)
    return os.environ | variables


def plugin_files(package, **backends):
    """The metadata that installs back ends, each given as "module:name"."""
    points = "".join(f"{name} = {target}\n" for name, target in backends.items())
    return {
        f"{package}-1.dist-info/METADATA": f"Name: {package}\nVersion: 1\n",
        f"{package}-1.dist-info/entry_points.txt": f"[orchestrate.backends]\n{points}",
    }
