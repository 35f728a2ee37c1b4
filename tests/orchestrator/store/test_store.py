"""The folder of runs, and what a run's file holds."""

import sqlite3
import time
from contextlib import closing

import pytest

from orchestrator.errors import UsageError
from orchestrator.events import NodeJoined, ResultsArrived
from orchestrator.store import Store
from tests.orchestrator.run.scripted import ScriptedPool, drive, node
from tests.suite_files import kernel_table

SUITE = kernel_table("k", "k.c", range(1, 41))


def test_a_stored_run_replays_its_results_devices_and_sources(tmp_path):
    pool = ScriptedPool([node("a", 2)], lambda _, result: "pass" if result.index % 7 else "fail")
    recorded = drive(tmp_path, SUITE, pool, seed=9)
    run = Store(tmp_path / "store").open()
    batches = [event for event in run.events() if isinstance(event, ResultsArrived)]
    assert [
        (b.target, b.device, result) for b in batches for result in b.results
    ] == recorded.results
    assert recorded.statuses == {"pass": 34, "fail": 6}
    assert NodeJoined(node("a", 2)) in run.events()
    assert (run.settings.seed, list(run.kernels()[0].files)) == (9, ["k.c"])
    assert run.ending() == recorded.ended


def test_results_that_wait_for_an_earlier_case_are_on_disk_meanwhile(tmp_path):
    store = Store(tmp_path / "store")

    class FirstJobHangs(ScriptedPool):
        def submit(self, device, job):
            if 0 not in job.indices:
                super().submit(device, job)

    began = time.monotonic()

    def on_disk():
        assert time.monotonic() - began < 120
        return store.open().counts()["pass"] == 40 - 16

    recorded = drive(tmp_path, SUITE, FirstJobHangs([node("a", 2)]), interrupted=on_disk)
    assert recorded.statuses == {"pass": 24}


def test_runs_that_start_together_get_their_own_files(tmp_path):
    writers = [Store(tmp_path).create() for _ in range(5)]
    assert len({writer.name for writer in writers}) == 5
    for writer in writers:
        writer.close()


def test_another_format_or_a_damaged_file_is_refused_by_name_and_passed_over(tmp_path):
    for _ in range(3):
        drive(tmp_path, SUITE, ScriptedPool([node("a")]))
    store = Store(tmp_path / "store")
    oldest, newer, damaged = store.runs()
    with closing(sqlite3.connect(newer.path)) as db:
        db.execute("PRAGMA user_version = 99")
    damaged.path.write_bytes(b"not a database" * 100)
    with pytest.raises(UsageError, match="store format 99"):
        store.open(newer.name)
    with pytest.raises(UsageError, match="cannot be read"):
        store.open(damaged.name)
    with pytest.raises(UsageError, match="store format 99"):  # An older run is not the latest.
        store.open()
    assert [run.name for run in store.runs()] == [oldest.name]


def test_prune_keeps_the_latest_and_the_young(tmp_path):
    for _ in range(3):
        drive(tmp_path, SUITE, ScriptedPool([node("a")]))
    store = Store(tmp_path / "store")
    first, second, _ = store.runs()
    first.path.rename(first.path.with_stem("20200101-000000-000"))
    assert store.prune(keep=0, older_than=86400) == ["20200101-000000-000"]
    assert store.prune(keep=1) == [second.name]
    assert len(list(first.path.parent.glob("2*"))) == 1
