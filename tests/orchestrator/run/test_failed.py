"""`--failed` runs every failure again, or says which it leaves out."""

import pytest

from orchestrator.errors import OrchestrateError, UsageError
from orchestrator.run.execute import Run
from orchestrator.run.request import RunRequest
from orchestrator.run.selection import Selection
from orchestrator.store import Store
from tests.orchestrator.run.scripted import Recorder, ScriptedPool, node
from tests.suite_files import kernel_table

A, B = (kernel_table(name, "k.c", [1, 2, 3, 4]) for name in "ab")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.c").write_text("")
    (tmp_path / "s.toml").write_text(A + B)

    def run(failing="", suites=("s.toml",), k=(), shard=None, **flags):
        """`failing` has the kernels whose cases fail. Returns the ids that ran, and the end."""
        request = RunRequest(suites=suites, selection=Selection(k, shard=shard), **flags)
        prepared, recorder = Run(request), Recorder()
        if prepared.builds:
            pool = ScriptedPool([node("n")], lambda _, r: "fail" if r.id[0] in failing else "pass")
            prepared.execute(pool, [recorder])
        return sorted(result.id for *_, result in recorder.results), recorder.ended

    return run


def ids(kernels, sizes=(1, 2, 3, 4)):
    return [f"{kernel}/float32/{size}" for kernel in kernels for size in sizes]


def test_a_failure_stays_until_its_own_case_passes(run):
    run("ab")
    run(k=("a/",))
    run(build_only=True)
    assert run("b", failed="latest")[0] == ids("b")
    assert run(failed="latest")[0] == ids("b")
    assert run(failed="latest")[0] == []


def test_a_shard_repeats_all_of_its_own_failures(run):
    ran, _ = run("ab", shard=(1, 2))
    assert run("ab", shard=(1, 2), failed="latest")[0] == ran == ids("ab", (1, 3))


@pytest.mark.parametrize("name", ["s", "./s.toml", "{folder}/s.toml", "link.toml"])
def test_the_suite_is_known_by_any_name_and_no_other_stands_in(run, tmp_path, name):
    (tmp_path / "other.toml").write_text(A)
    (tmp_path / "link.toml").symlink_to("s.toml")
    run("a")
    run(suites=("other.toml",))
    assert run(suites=(name.format(folder=tmp_path),), failed="latest")[0] == ids("a")


def test_a_suite_that_never_ran_is_refused(run, tmp_path):
    (tmp_path / "other.toml").write_text(A)
    run()
    with pytest.raises(UsageError, match=r"no run of other\.toml"):
        run(suites=("other.toml",), failed="latest")


def test_a_run_of_several_suites_counts_for_each(run, tmp_path):
    (tmp_path / "a.toml").write_text(A)
    (tmp_path / "b.toml").write_text(B)
    run("ab", suites=("a.toml", "b.toml"))
    ran, ended = run(suites=("b.toml",), failed="latest")
    assert (ran, ended.status) == (ids("b"), 0)


def test_failures_under_another_seed_wait_for_the_next_run(run):
    run("a", k=("a/",), seed=3)
    run("b", k=("b/",))
    ran, ended = run(failed="latest")
    assert (ran, ended.status) == (ids("b"), 3)
    assert "4 cases that failed with --seed 3" in ended.incomplete[0]
    ran, ended = run(failed="latest")
    assert (ran, ended.status, Store(".orchestrate").open().settings.seed) == (ids("a"), 0, 3)


def test_ids_that_are_gone_are_named_until_the_whole_suite_has_run(run, tmp_path):
    run("ab")
    (tmp_path / "s.toml").write_text(A + B.replace('"b"', '"c"'))
    ran, ended = run(failed="latest")
    assert (ran, ended.status) == (ids("a"), 3)
    assert "4 failed cases that the suite no longer has, of b" in ended.incomplete[0]
    run()
    assert run(failed="latest") == ([], None)


@pytest.mark.parametrize("flags", [{"failed": "latest"}, {"resume": "latest"}])
def test_an_older_run_never_stands_in_for_a_damaged_one(run, flags):
    run()
    run("a")
    latest = Store(".orchestrate").paths()[-1]
    latest.write_bytes(latest.read_bytes()[:5000])
    with pytest.raises(OrchestrateError, match=f"{latest.stem}.* cannot be read") as raised:
        run(**flags)
    assert raised.value.status == 3
    assert run()[1].status == 0
    assert run(failed="latest") == ([], None)
