"""`--coverage` in the driver: turns the workers' reports into events, and closes the account."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from orchestrator.atomic import replace_file
from orchestrator.events import Event, LinesCovered, Notice
from orchestrator.reports.coverage import LineCoverage
from orchestrator.reports.text import listed
from workers.model.job import CoverageReport
from workers.model.kernel import Kernel
from workers.model.text import encodable

MEASURED = "it is measured for C and C++ sources that run natively, and on the emulated GPU"


class CoverageLedger(LineCoverage):
    """A listener, so that a resumed run knows what is stored."""

    def __init__(self, kernels: Sequence[Kernel], emit: Callable[[Event], None]) -> None:
        super().__init__()
        self._by_name, self._emit = {kernel.name: kernel for kernel in kernels}, emit

    def add(self, report: CoverageReport) -> None:
        kernel = self._by_name[report.kernel]
        for path, lines in report.files.items():
            real = encodable(os.path.realpath(Path(kernel.root, path)))
            source = kernel.files[path].decode("utf-8-sig", errors="replace")
            if news := self.news(LinesCovered(kernel.name, path, real, lines, source)):
                self._emit(news)

    def close(self, selected: Iterable[str], lcov: Path, strict: bool) -> list[str]:
        """Writes the lcov file, and names the kernels without coverage.

        Returns why the run is incomplete, as `report_unsanitized` decides that.
        """
        reasons = []
        if left := [name for name in selected if name not in self.kernels]:
            self._emit(Notice(f"No coverage: {listed(left)}: {MEASURED}", closing=True))
        if not self.kernels:
            return ["--coverage measured nothing"]
        if left and strict:
            reasons.append("--strict, and some kernels have no coverage")
        try:
            replace_file(lcov, self.lcov_bytes())
        except OSError as error:
            reasons.append(f"{lcov} cannot be written: {error.strerror}")
        return reasons
