import pytest

from orchestrator.errors import UsageError
from orchestrator.suite import load_suites
from tests.support import write_files

SOURCES = {"k.c": "", "k.cu": "", "k.cl": "", "k.py": "def softmax(x): ...\n"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with an empty source for each kind of back end."""
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, SOURCES)
    return tmp_path


@pytest.fixture
def load(folder):
    def load(suite, files=None):
        write_files(folder, {"s.toml": suite, **(files or {})})
        return load_suites(["s.toml"])

    return load


@pytest.fixture
def kernel(load):
    """The one kernel with these keys."""

    def kernel(keys="", files=None, op="softmax", source="k.c"):
        (only,) = load(f'[[kernel]]\nop = "{op}"\nsource = "{source}"\n{keys}', files)
        return only

    return kernel


@pytest.fixture
def refusal(load):
    def refusal(suite, files=None):
        with pytest.raises(UsageError) as raised:
            load(suite, files)
        return str(raised.value)

    return refusal
