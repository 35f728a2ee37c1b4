"""Runs one case in this process, and says how it went."""

import os
import shlex
import sys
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
    MachineError,
    Result,
    Verdict,
)
from workers.runner.runner import Runner
from workers.sandbox.under_tools import ToolChecks
from workers.system.environment import (
    forget_preloads,
    has_sanitizer_options,
    heap_checks,
    preloading,
    sanitizer_options,
    without_secrets,
)
from workers.system.linux import unbuffer_stdout
from workers.system.tracebacks import own_traceback
from workers.triage.unsupervised import InProcessWatchdog, is_debugged


def replay(stored_case: StoredCase, case: Case, save: Path | None, deadlines: bool) -> NoReturn:
    """Runs the case and exits without cleaning up, as the kernel may have damaged the process."""
    _print_header(stored_case)

    def report(verdict: Verdict) -> None:
        _print_result(
            stored_case, verdict.result(case, stored_case.result.index, stored_case.result.id)
        )

    watch = InProcessWatchdog(report, ExitStatus.FAILED, deadlines)
    status = ExitStatus.INCOMPLETE
    try:
        backend = find_backend(stored_case.kernel.backend)
        with watch.watching(backend.convention == "array", _has_sanitizer(stored_case)):
            status = _run(stored_case, case, watch, save)
    except CaseEnded as ended:
        report(ended.verdict)
        status = ExitStatus.FAILED if isinstance(ended, Failed) else status
    except KeyboardInterrupt:
        status = ExitStatus.INTERRUPTED
    except MachineError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
    except BaseException as error:
        print(printable(own_traceback(error)), file=sys.stderr)
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)


def adopt_environment(stored_case: StoredCase) -> None:
    """Sets the environment of a worker's child. Call it before any user's code is imported."""
    backend, failure = find_backend(stored_case.kernel.backend), stored_case.result.failure
    aborted = failure is not None and failure.cause == "SIGABRT"
    if _has_sanitizer(stored_case):
        if not has_sanitizer_options():  # The runtimes read only what a program started with.
            variables = sanitizer_options(symbolize=is_debugged())
            variables |= preloading(backend.preloads(stored_case.kernel))
            os.execve(sys.executable, sys.orig_argv, os.environ | variables)
    elif aborted and backend.checks_heap and (checks := heap_checks()):
        # Only a new program can change its allocator. Debuggers follow an exec.
        os.execve(sys.executable, sys.orig_argv, os.environ | checks)
    forget_preloads()
    variables = without_secrets() | kernel_environment(backend, stored_case.device)
    os.environ.clear()
    os.environ.update(variables)
    unbuffer_stdout()


def _has_sanitizer(stored_case: StoredCase) -> bool:
    kernel = stored_case.kernel
    return not stored_case.device.emulator and find_backend(kernel.backend).has_sanitizer(kernel)


def _run(
    stored_case: StoredCase, case: Case, watch: InProcessWatchdog, save: Path | None
) -> ExitStatus:
    about = stored_case.kernel, stored_case.variant, stored_case.device, stored_case.run.settings
    runner = Runner(*about, watch, may_fork=True)
    if save and not _save(runner, case, stored_case.result.failure, save):
        return ExitStatus.USAGE
    result = runner.run(case)
    if result.held and (tools := ToolChecks(*about)):
        (verdict,) = tools.check(stored_case.kernel, [case], result.seconds)
        result = verdict.result(case, result.index, result.id) if verdict else result
    if result.expected:
        known = f"known: {result.expected.reason}"
        result.note, result.expected = known, Expectation("rule", known)
        if (
            stored_case.result.status == "xfail"
        ):  # Then the known failure is what the user asks to see.
            result.expected = None
    _print_result(stored_case, result)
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


def _print_header(stored_case: StoredCase) -> None:
    stored, settings, device = stored_case.result, stored_case.run.settings, stored_case.device
    before = stored.status if stored.status == "pass" else f"{stored.status}: {message(stored)}"
    lines = [
        ("case", stored.id),
        ("run", f"{stored_case.run.name}, seed {settings.seed}"),
        ("was", before),
        ("device", f"{device.name} ({device.model})"),
        *stored_case.notes,
    ]
    _print([Detail(label, printable(text)) for label, text in lines])


def _print_result(stored_case: StoredCase, result: Result) -> None:
    words = "every check held" if result.status == "pass" else message(result)
    _say(f"\n{result.status.upper()}: {printable(words)}")
    details = case_details(Example(stored_case.target, stored_case.device, result), None)
    _print([detail for detail in details if detail.label not in ("case", "next")])
    failure = stored_case.result.failure
    if result.status == "pass" and failure and failure.cause == "sequence":
        _print([Detail("note", "it failed only after other cases; valgrind may show why")])


def _print(details: list[Detail]) -> None:
    if details:
        _say(in_plain_text(details))


def _say(text: str) -> None:
    with suppress(BrokenPipeError):  # As under `| head`. The exit status still tells.
        print(text, flush=True)
