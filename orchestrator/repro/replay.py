"""Runs one case in this process, and says how it went."""

import os
import shlex
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from orchestrator.errors import ExitStatus
from orchestrator.reports.details import Detail, case_details, in_plain_text, message
from orchestrator.reports.tally import Example
from orchestrator.reports.text import printable
from orchestrator.repro.stored_case import StoredCase
from workers.backends import find_backend, kernel_environment
from workers.model.case import Case
from workers.model.result import (
    FAILING,
    CaseEnded,
    Expectation,
    Failed,
    Failure,
    Result,
    Verdict,
)
from workers.runner.runner import Runner
from workers.system.environment import forget_heap_checks, heap_checks, without_secrets
from workers.system.linux import unbuffer_stdout
from workers.triage.unsupervised import InProcessWatchdog


def replay(subject: StoredCase, case: Case, save: Path | None, deadlines: bool) -> NoReturn:
    """Ends the process, which the kernel may have damaged."""
    _introduce(subject)

    def report(verdict: Verdict) -> None:
        _print_result(subject, verdict.result(case, subject.stored.index, subject.stored.id))

    watch = InProcessWatchdog(report, ExitStatus.FAILED, deadlines)
    status = ExitStatus.INCOMPLETE
    try:
        with watch.watching(find_backend(subject.kernel.backend).convention == "array"):
            status = _run(subject, case, watch, save)
    except CaseEnded as ended:
        report(ended.verdict)
        status = ExitStatus.FAILED if isinstance(ended, Failed) else status
    except KeyboardInterrupt:
        status = ExitStatus.INTERRUPTED
    except Exception:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)


def adopt_environment(subject: StoredCase) -> None:
    """That of a worker's child. It must come before a user's op or a framework is imported."""
    backend, failure = find_backend(subject.kernel.backend), subject.stored.failure
    aborted = failure is not None and failure.cause == "SIGABRT"
    if aborted and backend.checks_heap and (checks := heap_checks()):
        # Only a new program can change its allocator. Debuggers follow an exec.
        os.execve(sys.executable, sys.orig_argv, os.environ | checks)
    forget_heap_checks()
    variables = without_secrets() | kernel_environment(backend, subject.device)
    os.environ.clear()
    os.environ.update(variables)
    unbuffer_stdout()


def _run(
    subject: StoredCase, case: Case, watch: InProcessWatchdog, save: Path | None
) -> ExitStatus:
    runner = Runner(subject.kernel, subject.variant, subject.device, subject.run.settings, watch)
    if save and not _save(runner, case, subject.stored.failure, save):
        return ExitStatus.USAGE
    result = runner.run(case)
    if result.expected:
        known = f"known: {result.expected.reason}"
        result.note, result.expected = known, Expectation("rule", known)
        if subject.stored.status == "xfail":  # Then the known failure is what the user asks to see.
            result.expected = None
    _print_result(subject, result)
    if result.status in ("pass", "xfail"):
        return ExitStatus.OK
    return ExitStatus.FAILED if result.status in FAILING else ExitStatus.INCOMPLETE


def _save(runner: Runner, case: Case, failure: Failure | None, folder: Path) -> bool:
    from workers.triage.saving import save_case

    try:
        has_script = save_case(runner, case, failure, folder)
    except OSError as error:
        print(printable(f"error: cannot save in {folder}: {error.strerror}"), file=sys.stderr)
        return False
    text = f"python {shlex.quote(str(folder / 'repro.py'))}"
    if not has_script:
        text = f"the arrays are in {folder}; there is no script for this back end"
    _print([Detail("saved", text)])
    return True


def _introduce(subject: StoredCase) -> None:
    stored, settings, device = subject.stored, subject.run.settings, subject.device
    before = stored.status if stored.status == "pass" else f"{stored.status}: {message(stored)}"
    lines = [
        ("case", stored.id),
        ("run", f"{subject.run.name}, seed {settings.seed}"),
        ("was", before),
        ("device", f"{device.name} ({device.model})"),
        *subject.notes,
    ]
    _print([Detail(label, printable(text)) for label, text in lines])


def _print_result(subject: StoredCase, result: Result) -> None:
    words = "every check held" if result.status == "pass" else message(result)
    _say(f"\n{result.status.upper()}: {printable(words)}")
    details = case_details(Example(subject.target, subject.device, result), None)
    _print([detail for detail in details if detail.label not in ("case", "next")])
    failure = subject.stored.failure
    if result.status == "pass" and failure and failure.cause == "sequence":
        _print([Detail("note", "it failed only after other cases; valgrind may show why")])


def _print(details: list[Detail]) -> None:
    if details:
        _say(in_plain_text(details))


def _say(text: str) -> None:
    with suppress(BrokenPipeError):  # As under `| head`. The exit status still tells.
        print(text, flush=True)
