"""The driver's work must not grow with workers, kernels or cases that it need not touch."""

from itertools import count

import pytest

from orchestrator.errors import OrchestrateError
from orchestrator.run import scheduler, triage
from orchestrator.run.case_counts import matrix_of
from orchestrator.suite import load_suites
from tests.orchestrator.run.scripted import ScriptedPool, drive, node
from tests.suite_files import kernel_table, write_suite
from workers.cases import matrix
from workers.model.job import Diagnose


def test_idle_workers_are_not_asked_at_every_step(tmp_path, monkeypatch):
    asked, choose = count(), scheduler.choose_queue
    monkeypatch.setattr(scheduler, "choose_queue", lambda *given: (next(asked), choose(*given))[1])
    pool = ScriptedPool([node(f"n{number}", cores=10) for number in range(30)], lambda *_: "fail")
    run = drive(tmp_path, kernel_table("k", "k.c", range(1, 301)), pool)
    assert run.statuses == {"fail": 300} and {r.attempts for r in run.by_size.values()} == {2}
    assert next(asked) < 3 * (len(pool.jobs) + len(pool.started))


def test_with_many_failing_kernels_shrinking_is_cut_short_and_that_is_said(tmp_path, monkeypatch):
    monkeypatch.setattr(triage, "MANY_KERNELS", 9)
    monkeypatch.setattr(triage, "time", type("Clock", (), {"monotonic": count().__next__}))
    pool = ScriptedPool([node("a")], lambda *_: "fail")
    run = drive(tmp_path, "".join(kernel_table(f"k{n}", "k.c", [1]) for n in range(10)), pool)
    shrunk = [job.kernel for _, job in pool.jobs if isinstance(job, Diagnose)]
    assert shrunk == list(range(len(shrunk))) and 0 < len(shrunk) < 10
    assert any("went unshrunk after 6 s" in text for text in run.notices)


def test_a_counted_build_is_planned_only_when_a_case_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_CACHE", str(tmp_path))
    (tmp_path / "k.c").touch()
    (kernel,) = load_suites([write_suite(tmp_path, {"k": {"source": "k.c"}})])
    plans, plan = [], matrix._plan
    monkeypatch.setattr(matrix, "_plan", lambda *given: plans.append(given) or plan(*given))
    first, second = (matrix_of(kernel, kernel.variants[0], "quick") for _ in range(2))
    assert len(second) == len(first) and len(plans) == 1
    assert list(second) == list(first) and len(plans) == 2

    (record,) = (tmp_path / "counts").iterdir()
    record.write_text("1")  # Cut short.
    assert len(matrix_of(kernel, kernel.variants[0], "quick")) == len(first)
    assert len(matrix_of(kernel, kernel.variants[0], "standard")) > len(first)
    record.write_text("1\n")
    with pytest.raises(OrchestrateError, match="miscounts"):
        matrix_of(kernel, kernel.variants[0], "quick")[0]
