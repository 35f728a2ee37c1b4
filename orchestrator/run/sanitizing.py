"""Says which kernels were to be sanitized and were not, so that no pass claims more than it has."""

from collections import defaultdict

from orchestrator.events import Notice
from orchestrator.reports.tally import labelled
from orchestrator.reports.text import listed
from orchestrator.run.placement import why_unsanitized
from orchestrator.run.session import Session
from workers.backends import find_backend
from workers.backends.build.libraries import is_shared
from workers.model.device import CPU
from workers.model.kernel import Kernel

NOT_COMPILED = (".o", ".a", ".s", ".S")


def report_unsanitized(session: Session, strict: bool) -> None:
    """The run is incomplete if nothing was checked, or with `strict` if anything was not."""
    names: dict[str, list[str]] = defaultdict(list)
    is_any_checked = False
    for target, build, group in session.planned.values():
        kernel, emulator = build.kernel, group.needs.emulator
        if not (kernel.sanitize and target.cases):
            continue
        if emulator and emulator.kind != CPU.name:  # It makes a sanitizer's checks by itself.
            is_any_checked = True
        elif not target.sanitized:
            why = why_unsanitized(kernel, target.note) if target.slot else "no device runs it"
            names[str(why)].append(labelled(kernel.name, target))
        else:
            is_any_checked = True
            if files := _not_compiled(kernel):
                why = f"only its C and C++ sources are, and not {listed(files)}"
                names[why].append(kernel.name)
    for why, kernels in names.items():
        session.emit(Notice(f"Not sanitized: {listed(kernels)}: {why}", closing=True))
    if names and not is_any_checked:
        session.incomplete.append("nothing was sanitized")
    elif names and strict:
        session.incomplete.append("--strict, and some kernels were not sanitized")


def _not_compiled(kernel: Kernel) -> list[str]:
    is_compiled_in = find_backend(kernel.backend).has_sanitizer(kernel)
    paths = (*kernel.sources, *kernel.libraries) if is_compiled_in else ()
    return [path for path in paths if is_shared(path) or path.endswith(NOT_COMPILED)]
