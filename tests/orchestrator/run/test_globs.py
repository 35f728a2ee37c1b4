"""The index of patterns finds what trying each would, and tries few."""

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.run import globs
from orchestrator.run.globs import GlobIndex, compile_globs


@given(
    st.lists(st.text("ab/*?[]!", max_size=10), max_size=6),
    st.text("ab/[]", min_size=1, max_size=12),
)
def test_the_index_agrees_with_trying_every_pattern(patterns, case_id):
    patterns += [f"{case_id[:7]}*", f"*{case_id[-7:]}"]
    expected = [at for at, pattern in enumerate(patterns) if compile_globs([pattern])(case_id)]
    assert list(GlobIndex(patterns).matching(case_id)) == expected


def test_few_of_many_patterns_are_tried(monkeypatch):
    tried = []
    monkeypatch.setattr(globs, "compile_globs", lambda g: tried.append(g) or compile_globs(g))
    forms = ("kernel-{}-c/*", "relu6-c/float32/{}/*", "*/float16/{}x3*")
    index = GlobIndex([form.format(number) for form in forms for number in range(3000)])
    assert list(index.matching("relu6-c/float32/1234/wide")) == [4234]
    assert 0 < len(tried) < 20
