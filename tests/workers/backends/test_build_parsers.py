"""Our readers of binaries, includes and flags, against the real tools and against noise."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.suite.flags import read_flags
from orchestrator.suite.mistakes import MistakeError
from workers.backends.build.binaries import (
    THIN_ARCHIVE,
    Dynamic,
    dynamic_section,
    is_whole,
    processor,
    thin_members,
)
from workers.backends.build.includes import mentions
from workers.backends.build.inputs import InputList


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "libx.so"
    flags = ["-Wl,-soname,libx.so.1,-rpath,${ORIGIN}/a:/b,--no-as-needed", "-nostdlib", "-lm"]
    subprocess.run(["cc", "-shared", "-x", "c", "/dev/null", *flags, "-o", path], check=True)
    return path.read_bytes()


def test_a_dynamic_section_reads_as_it_was_linked(library):
    section = dynamic_section(library)
    assert section._replace(needed=()) == Dynamic("libx.so.1", (), ("$ORIGIN/a", "/b"))
    assert "libm.so.6" in section.needed
    assert is_whole(library)


@given(st.data())
def test_a_damaged_binary_is_no_exception(library, data):
    damaged = bytearray(library[: data.draw(st.integers(0, len(library) - 1))])
    assert not is_whole(bytes(damaged))
    damaged += library[len(damaged) :] if data.draw(st.booleans()) else b"\0"
    for at, byte in data.draw(st.lists(st.tuples(st.integers(0, 600), st.integers(0, 255)))):
        damaged[at % len(damaged)] = byte
    assert isinstance(dynamic_section(bytes(damaged)), Dynamic)
    assert processor(bytes(damaged[:20])) != ""
    assert isinstance(thin_members(THIN_ARCHIVE + damaged), list)


GAPS = st.lists(st.sampled_from([" ", "\t", "/* */", "/*\n*/", "\\\n"]), max_size=2).map("".join)


@given(
    before=st.sampled_from(["", "\ufeff", "int a;\n", "// a\n"]),
    gaps=st.tuples(GAPS, GAPS, GAPS),
    sign=st.sampled_from(["#", "%:"]),
    word=st.sampled_from(["include", "import", "inc\\\nlude"]),
    name=st.text("ab #$'é", min_size=1, max_size=4).map("{}.h".format),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_an_include_is_found_as_the_preprocessor_finds_it(
    tmp_path, before, gaps, sign, word, name, line_end
):
    text = f'{before}{gaps[0]}{sign}{gaps[1]}{word}{gaps[2]}"{name}"\n'.replace("\n", line_end)
    (tmp_path / "k.c").write_bytes(text.encode())
    (tmp_path / name).touch()
    command = ["cc", "-w", "-M", "-MF", "k.c.d", str(tmp_path / "k.c")]
    subprocess.run(command, cwd=tmp_path, check=True)
    inputs = InputList(tmp_path)
    inputs.add_compilation("k.c", [], "")
    assert mentions(text.encode()).quoted == (name,)
    assert str(tmp_path / name) in inputs.result().outside


PIECES = ["-I", "-L", "-Wl,", "-include", "-Xlinker", "-D", "@", "=", ",", " ", "'", "a", "/", ".."]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), max_size=4))
def test_flags_are_kept_or_refused_with_a_reason(tmp_path, written):
    try:
        words = [flag.prefix + flag.path for flag in read_flags(written, tmp_path)]
    except MistakeError as error:
        assert "cannot be split" in str(error)
    else:
        if not any(mark in "".join(written) for mark in (" ", "-Wl,", "-Xlinker=")):
            assert words == list(filter(None, written))
