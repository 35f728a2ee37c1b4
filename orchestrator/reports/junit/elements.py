"""The pieces of a JUnit file, as text."""

from collections import Counter
from html import escape

from orchestrator.events import Target
from orchestrator.reports.text import one_line, printable, settings_text
from workers.model.result import Result, Status

ELEMENTS: dict[Status, str] = {
    "pass": "",
    **dict.fromkeys(("fail", "flaky", "xpass"), "failure"),
    **dict.fromkeys(("crash", "timeout", "error"), "error"),
    **dict.fromkeys(("skip", "built", "xfail"), "skipped"),
}
_OPENING = "    <testcase "


def case_name(target: Target, result: Result) -> str:
    # The configurations of a search share their ids, and GitLab drops a repeated name.
    params = target.variant.params
    return f"{result.id} [{settings_text(params)}]" if params else result.id


def case(name: str, seconds: float, status: Status, summary: str, body: str) -> str:
    """A test case that lacks only `classname`, which is not known until the run ends."""
    opening = f'{_OPENING}name={quoted(name)} time="{seconds:.6f}"'
    if status == "pass":
        return f"{opening}/>\n"
    return f"{opening}>{outcome(ELEMENTS[status], status, summary, body)}</testcase>\n"


def classname(kernel: str, slot: str, with_slot: bool) -> str:
    # Jenkins reads a dot as the end of a package's name.
    parts = (kernel, slot or "none") if with_slot else (kernel,)
    return ".".join(part.replace(".", "_") for part in parts)


def classified(cases: str, classname: str) -> str:
    return cases.replace(_OPENING, f"{_OPENING}classname={quoted(classname)} ")


def without(cases: str, name: str) -> str:
    """Test cases as `case` makes them, less the one of this name."""
    kept = (each for each in cases.split(_OPENING) if not each.startswith(f"name={quoted(name)}"))
    return _OPENING.join(kept)


def outcome(element: str, kind: str, summary: str, body: str) -> str:
    return f'<{element} type="{kind}" message={quoted(summary)}>{escaped(body)}</{element}>'


def counts(elements: Counter[str]) -> str:
    failures, errors = elements["failure"], elements["error"]
    return f'tests="{elements.total()}" failures="{failures}" errors="{errors:d}"'


def properties(facts: dict[str, str]) -> str:
    each = (f'<property name="{name}" value={quoted(value)}/>' for name, value in facts.items())
    return f"    <properties>{''.join(each)}</properties>\n"


def quoted(text: str) -> str:
    return f'"{escape(one_line(text))}"'


def escaped(text: str) -> str:
    return escape(printable(text), quote=False)


def size(xml: str) -> int:
    return len(xml.encode())
