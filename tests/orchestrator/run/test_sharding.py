"""Shards and case queues neither lose nor repeat a case."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import UsageError
from orchestrator.run.case_queue import CaseQueue, PlannedTarget
from orchestrator.run.selection import Selection, select
from orchestrator.suite import load_suites
from tests.suite_files import kernel_table
from tests.support import write_files
from workers.model.result import Verdict


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    suite = kernel_table("a", "k.c", range(1, 14), 'dtypes = ["f32", "f64"]\nseeds = 2')
    suite += kernel_table("b", "k.c", [1]) + kernel_table("c", "k.c", range(5, 12))
    write_files(folder, {"suite.toml": suite, "k.c": ""})
    return load_suites([folder / "suite.toml"])


def ids(kernels, **selection):
    try:
        builds = select(kernels, Selection(**selection), "quick")
    except UsageError:
        return []
    return [build.case_id(index) for build in builds for index in build.indices]


@settings(max_examples=40)
@given(parts=st.integers(1, 70), patterns=st.sampled_from([(), ("1",), ("a/*64", "c/"), ("draw",)]))
def test_shards_split_the_selection_evenly_and_exactly(kernels, parts, patterns):
    shards = [ids(kernels, patterns=patterns, shard=(i + 1, parts)) for i in range(parts)]
    whole = ids(kernels, patterns=patterns)
    assert whole and sorted(case for shard in shards for case in shard) == sorted(whole)
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@settings(max_examples=40)
@given(done=st.sets(st.integers(0, 25)), random=st.randoms(use_true_random=False))
def test_a_case_queue_releases_the_rest_once_and_in_order(kernels, done, random):
    build = select(kernels, Selection(), "quick")[0]
    queue = CaseQueue(PlannedTarget(None, build, None), build.indices, sorted(done))
    out, released = [], []
    while out or queue.waiting:
        if queue.waiting and (not out or random.random() < 0.5):
            out.append(queue.take(sharing=random.randint(1, 9)))
            continue
        span = out.pop(random.randrange(len(out)))
        if not span.losses and random.random() < 0.2:
            queue.lose(span, None, "killed")
            continue
        answered = range(span.start, random.randint(span.start + 1, span.stop))
        queue.answer(
            span, None, [build.matrix.result(index, Verdict("pass")) for index in answered]
        )
        released += [result.index for event in queue.release() for result in event.results]
    assert not list(queue.release()) and queue.finished
    assert released == sorted(set(build.indices) - done)
