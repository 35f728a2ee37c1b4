"""`orchestrate bench`, with the real compiler."""

from itertools import pairwise

import pytest

from tests.orchestrator.performance.kernels import command, timed_events, write_timed_suite
from tests.support import SUITES, need, orchestrate, write_files


def test_only_kernels_that_pass_are_timed_and_they_are_shown_fastest_first(tmp_path):
    write_timed_suite(
        tmp_path,
        'name = "slow"\ndefines = { KIND = "right", DELAY = 20000 }',
        'name = "fast"\ndefines = { KIND = "right", DELAY = 0 }',
        'name = "tail"\ndefines = { KIND = "drops_tail", DELAY = 0 }\nshapes = [[13]]',
    )
    finished = command(tmp_path, "bench", "--shape", "4096")
    assert finished.status == 1, finished.text
    found = {timed.case_id: timed.timing for timed in timed_events(tmp_path)}
    assert set(found) == {"slow/float32/4096", "fast/float32/4096"}
    slow = found["slow/float32/4096"]
    assert 0.02 <= slow.low <= slow.median <= slow.high and slow.bytes_moved == 2 * 4096 * 4
    assert slow.share_of_copy < 0.01 and not slow.cold_cache
    table = finished.text.partition("GFLOP/s")[2]
    assert 0 < table.index("fast") < table.index("slow")
    (skipped,) = finished.with_status("skip")
    assert skipped["id"] == "tail/float32/4096" and "did not pass" in skipped["message"]
    assert len({each["id"] for each in finished.results}) == len(finished.results)


@pytest.mark.slow
def test_diff_finds_a_real_slowdown(tmp_path):
    for delay in (0, 200_000):
        write_timed_suite(
            tmp_path, f'inputs = ["normal"]\ndefines = {{ KIND = "right", DELAY = {delay} }}'
        )
        assert command(tmp_path, "bench").status == 0
    finished = orchestrate(tmp_path, "diff", "--exit-code")
    assert finished.status == 1 and finished.text.splitlines()[-1] == "1 slower"


def test_a_cold_cache_is_said_and_is_not_compared_with_a_warm_one(tmp_path):
    write_timed_suite(tmp_path, 'inputs = ["normal"]\ndefines = { KIND = "right", DELAY = 0 }')
    assert "cold cache" not in command(tmp_path, "bench").text
    finished = command(tmp_path, "bench", "--cache", "cold", "--html", "page.html")
    (timing,) = (each["timing"] for each in finished.results if "timing" in each)
    share = timing["bytes_moved"] / timing["median"] / timing["copy_bandwidth"]
    assert timing["cold_cache"] and timing["share_of_copy"] == pytest.approx(share)
    for report in (finished.text, (tmp_path / "page.html").read_text()):
        assert all(words in report for words in ("cold cache", "of copy", f"{share:.0%}"))
    finished = orchestrate(tmp_path, "diff", "--exit-code")
    assert finished.status == 0 and "1 case timed with another --cache" in finished.text


def test_nothing_else_runs_on_the_node_while_a_case_is_timed(tmp_path):
    source = f"""
        import os, time
        import numpy as np

        def relu6(x):
            start = time.monotonic()
            time.sleep(0.003)
            with open({str(tmp_path / "log")!r}, "a") as log:
                print(start, time.monotonic(), x.size, file=log)
            return np.clip(x, 0, 6)
    """
    kernel = '[[kernel]]\nop = "relu6"\nsource = "k.py"\nshapes = [[7], [9]]\n'
    suite = "".join(f'{kernel}name = "k{number}"\n' for number in range(3))
    write_files(tmp_path, {"k.py": source, "suite.toml": suite})
    assert command(tmp_path, "bench", "--shape", "64", "-j", "2").status == 0
    calls = sorted(tuple(map(float, line.split())) for line in (tmp_path / "log").open())
    pairs = [(one, other) for one, other in pairwise(calls) if 64 in (one[2], other[2])]
    assert len(pairs) > 50 and all(one[1] <= other[0] for one, other in pairs)


def test_with_nothing_to_time_the_run_is_incomplete(tmp_path):
    write_timed_suite(tmp_path, 'requires = ["avx512_4fmaps"]')
    finished = command(tmp_path, "bench")
    assert finished.status == 3 and "avx512_4fmaps" in finished.text


@pytest.mark.extras
def test_the_bundled_suite_tunes_in_c_and_opencl_through_ray(tmp_path):
    need("opencl")
    flags = SUITES / "tune.toml", "--op", "matmul", "--shape", "48x48x48", "--effort", "quick"
    assert orchestrate(tmp_path, "tune", *flags, "--budget", "2").status == 0
    finished = orchestrate(tmp_path, "bench", *flags, "--no-ray", "--tuned", "tuned.json")
    assert finished.status == 0 and "TILE_M=" in finished.text and "TILE=" in finished.text
