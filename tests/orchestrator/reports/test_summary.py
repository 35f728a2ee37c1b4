"""What a run prints when it is piped, and the summary that it ends on."""

from msgspec.structs import replace

from orchestrator.errors import ExitStatus
from orchestrator.events import Diagnosed
from tests.orchestrator.reports.streams import (
    MARKUP,
    MISMATCH,
    Stream,
    device,
    with_markup_everywhere,
)
from workers.model.case import Case, Shape
from workers.model.result import Diagnosis, Failure


def test_900_failures_of_one_cause_are_one_entry_that_leads_to_the_fix(capsys):
    stream = Stream()
    target = stream.kernel("relu6-cuda", ["fail"] * 450)
    stream.kernel("relu6-cuda", ["fail"] * 450, dtype="float16")
    diagnosis = Diagnosis(Case(Shape((1,))), "x = [7.5]", MISMATCH, hint="declare finite = true")
    stream.events.append(Diagnosed(target, "relu6-cuda/float32/3", diagnosis))
    text = stream.end().summary(capsys)
    assert "1. FAIL relu6-cuda gives wrong values: 900 of 900 cases" in text
    assert "\n2. " not in text
    for expected in (
        "float32, float16 on H100 (node-a)",
        "y[16]    7.5  6.0",
        "only the last n mod 8 elements",
        "................X",
        "smallest  x = [7.5]",
        "hint      declare finite = true",
        "seed      7",
        "orchestrate repro relu6-cuda/float32/1",
        "orchestrate run suite.toml --failed night-1",
    ):
        assert expected in text
    assert text.splitlines()[-1] == "FAILED (1 cause): 900 failed in 12.5 s"


def test_different_causes_in_one_kernel_are_separate_entries(capsys):
    stream = Stream()
    target = stream.target("relu6-cuda", 2)
    stream.results(target, ["fail"])
    stream.results(target, ["crash"], Failure("memory", "SIGSEGV", "It read past x."), start=1)
    text = stream.end().summary(capsys)
    assert "FAIL relu6-cuda gives wrong values: 1 of 2" in text
    assert "CRASH relu6-cuda crashes: 1 of 2" in text


def test_a_failure_on_one_model_only_is_called_out(capsys):
    stream = Stream()
    stream.kernel("sum-cuda", ["pass", "fail"], slot="H100")
    stream.kernel("sum-cuda", ["pass", "pass"], slot="A100")
    stream.kernel("max-cuda", ["fail"], slot="H100")
    stream.kernel("max-cuda", ["fail"], slot="A100")
    text = stream.end().summary(capsys)
    assert text.count("only on   ") == 1
    assert "only on   H100; not on A100" in text
    assert text.count("fails only on H100") == 1


def test_a_model_that_did_not_finish_is_not_said_to_be_spared(capsys):
    stream = Stream()
    stream.kernel("sum-cuda", ["pass", "fail"], slot="H100")
    stream.results(stream.target("sum-cuda", 2, slot="A100"), ["pass"])
    text = stream.end().summary(capsys)
    assert "FAIL sum-cuda" in text and "only on" not in text


def test_built_interpreted_and_skipped_cases_are_plain_to_see(capsys):
    stream, cpu = Stream(), device("Xeon")
    stream.kernel("a-cuda", ["built"] * 3, reason="no GPU", on=cpu, note="built only")
    stream.kernel("b-triton", ["pass"] * 2, on=cpu, backend="triton", note="interpreted")
    stream.kernel("c-jax", ["skip"], reason="pip install jax", backend="jax")
    text = stream.end(ExitStatus.OK).summary(capsys)
    assert "cuda (built only)" in text and "triton (interpreted)" in text
    assert "pip install jax [c-jax]" in text
    assert text.splitlines()[-1].startswith("OK: 2 passed, 3 built but not run, 1 skipped")


def test_an_unfinished_run_says_why_and_how_to_finish_it(capsys):
    stream = Stream(store="my runs")
    stream.results(stream.target("relu6-cuda", 10), ["pass"] * 4)
    text = stream.end(ExitStatus.INCOMPLETE, ("the cluster was lost",)).summary(capsys)
    assert "Incomplete: the cluster was lost" in text
    assert "orchestrate run suite.toml --resume night-1 --store 'my runs'" in text
    assert "INCOMPLETE: 4 passed in 12.5 s; 6 not run" in text


def test_a_compile_error_that_kernels_share_is_printed_once(capsys):
    log = "\n".join(["a.c:3: error: expected ';'", *(f"note {n}" for n in range(500))])
    failure = Failure("build", "compile", "It does not compile.", output=log)
    stream = Stream()
    stream.kernel("exp-c", ["error"] * 50, failure)
    stream.kernel("log-c", ["error"] * 50, failure)
    text = stream.end().summary(capsys)
    assert text.count("expected ';'") == 1
    assert "note 499" not in text


def test_a_flood_of_output_shows_its_end(capsys):
    stream = Stream()
    output = "x" * 100_000 + "\n" + "noise\n" * 1000 + "last words"
    stream.kernel("exp-c", ["crash"], replace(MISMATCH, output=output))
    text = stream.end().summary(capsys)
    assert "last words" in text and len(text) < 3000


def test_names_and_output_stay_text(capsys):
    text = with_markup_everywhere().summary(capsys)
    assert f"1. FAIL {MARKUP}" in text
    assert all(character.isprintable() for character in text.replace("\n", ""))
