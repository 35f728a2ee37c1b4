"""Running the command as a user does."""

import json
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).parent.parent
SUITES = REPOSITORY / "suites"
COMMAND = [sys.executable, "-P", "-m", "orchestrator"]


@dataclass
class Finished:
    status: int
    text: str
    results: list[dict]

    def with_status(self, *statuses):
        return [result for result in self.results if result["status"] in statuses]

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


def run_suite(folder, suite, *flags, ray=False, **options):
    """`orchestrate run` in `folder`, with the results that it wrote."""
    report = folder / "results.jsonl"
    report.unlink(missing_ok=True)
    pool = [] if ray else ["--no-ray"]
    finished = orchestrate(folder, "run", suite, "--jsonl", report, *pool, *flags, **options)
    if report.exists():
        finished.results = [json.loads(line) for line in report.read_text().splitlines()]
    return finished
