"""Runs cases that have passed once more, under each of a back end's checking tools.

Such a tool starts a program of its own, and its log is whole only once that has ended. So each tool
gets a new process for a whole batch of cases, and a batch with a report is halved to find its case.
"""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, msgpack

from workers.backends import find_backend, kernel_environment
from workers.backends.base import CheckingTool, NativeProgram
from workers.model.case import Case, Variant
from workers.model.device import Device
from workers.model.job import Settings
from workers.model.kernel import Kernel
from workers.model.result import CaseEnded, DeviceLost, Failed, MachineError, Skipped, Verdict
from workers.runner.runner import Runner
from workers.sandbox.spawning import python_command
from workers.system.deadlines import run_until
from workers.system.environment import ONE_BLAS_THREAD, without_secrets

START_SECONDS = 600.0
SLOWDOWN = 1000
"""A tool gets this multiple of the time that the cases took without it."""
MAX_REPORTS = 3
"""Finding a report's case takes several processes, so after so many the search is given up."""


class ToolRequest(Struct, frozen=True):
    kernel: Kernel
    variant: Variant
    device: Device
    settings: Settings
    cases: Sequence[Case]


class ToolChecks:
    """Checks the cases of one build. It is false if there is no tool to do so."""

    def __init__(
        self, kernel: Kernel, variant: Variant, device: Device, settings: Settings
    ) -> None:
        self._about, self._device = (variant, device, settings), device
        self._backend = find_backend(kernel.backend)
        self._tools = self._backend.checking_tools(kernel, device)
        self._reports = 0

    def __bool__(self) -> bool:
        return bool(self._tools)

    def check(
        self, kernel: Kernel, cases: Sequence[Case], seconds: float, insist: bool = True
    ) -> list[Verdict | None]:
        """For each case a failure, a skip if it could not be checked, or None if it is clean.

        Without `insist`, cases may be skipped once the build has enough reports.
        """
        verdicts: dict[int, Verdict] = {}

        def search(tool: CheckingTool, batch: list[int]) -> None:
            if not insist and self._reports >= MAX_REPORTS:
                note = f"not sanitized, since the kernel has {MAX_REPORTS} reports already"
                verdicts.update(dict.fromkeys(batch, Verdict("skip", note=note)))
                return
            ended = self._run(tool, kernel, [cases[at] for at in batch], seconds)
            if isinstance(ended, Failed) and len(batch) > 1:
                search(tool, batch[: len(batch) // 2])
                search(tool, batch[len(batch) // 2 :])
                if verdicts.keys().isdisjoint(batch):  # A report is never dropped.
                    note = (
                        f"{tool.name} reported it in {len(batch)} cases together, and in none alone"
                    )
                    verdicts[batch[0]] = Verdict("fail", ended.failure, note)
            elif ended:
                self._reports += isinstance(ended, Failed)
                verdicts.update(dict.fromkeys(batch, ended.verdict))

        for tool in self._tools:
            if left := [at for at in range(len(cases)) if at not in verdicts]:
                search(tool, left)
        return [verdicts.get(at) for at in range(len(cases))]

    def _run(
        self, tool: CheckingTool, kernel: Kernel, cases: list[Case], seconds: float
    ) -> CaseEnded | None:
        """Raises `MachineError`."""
        variables = kernel_environment(self._backend, self._device)
        try:
            with tempfile.TemporaryDirectory() as folder:
                log, request = Path(folder, "log"), Path(folder, "request")
                request.write_bytes(msgpack.encode(ToolRequest(kernel, *self._about, cases)))
                log.touch()
                command = [*tool.command(log), *python_command(__name__, request)]
                limit = START_SECONDS + SLOWDOWN * seconds
                done = run_until(command, limit, without_secrets() | variables | ONE_BLAS_THREAD)
                ended, is_finished = (
                    tool.read(log.read_text(errors="replace")),
                    not request.exists(),
                )
        except subprocess.TimeoutExpired:
            return Skipped(f"{tool.name} did not end in time")
        except OSError as error:
            raise MachineError(f"{tool.name} cannot be run: {error}") from None
        if ended or is_finished:
            return ended
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return Skipped(f"it did not run to its end under {tool.name}: {said or 'no reason given'}")


def main(path: str) -> None:
    """The program under a tool. It removes its request to show that it launched every case."""
    request = msgpack.decode(Path(path).read_bytes(), type=ToolRequest)
    runner = Runner(request.kernel, request.variant, request.device, request.settings)
    assert isinstance(runner.program, NativeProgram)
    runner.program.use_exact_memory()
    for case in request.cases:
        with suppress(DeviceLost):  # A tool ends the context at a fault, and has logged that.
            if (result := runner.run(case)).held:
                continue
            print(result.failure.message if result.failure else result.note, file=sys.stderr)
        return
    Path(path).unlink()
