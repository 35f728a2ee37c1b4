"""The commands in the pages are parsed by the real command line, and most are run."""

import re
import shlex
from itertools import takewhile

import pytest
import typer

from orchestrator.cli import app
from orchestrator.suite.paths import BUNDLED
from tests.docs.markdown import PAGES, blocks, prose
from tests.support import REPOSITORY, orchestrate
from workers.backends import find_backend

GROUP = typer.main.get_command(app)
SHELLS = ("sh", "bash", "console", "yaml", "cron", "groovy")
COMMAND = re.compile(r"(?:^|[\s/'\"])orchestrate ((?!is )[a-z-].*)")
RUN_NAME = re.compile(r"20\d{6}[\d-]*")

NEEDS_MORE_THAN_THIS_MACHINE = ("--address", "--require", "--wait")
NEEDS_AN_INTERRUPTED_RUN = ("--resume",)
SELECTION = {"-k", "--op", "--backend", "--dtype"}
ONE_SMALL_BUILD = ("--op", "relu6", "--backend", "c", "--dtype", "float32")


def name_of(page):
    return str(page.relative_to(REPOSITORY))


def commands(page):
    """The words after `orchestrate`, up to the first that belongs to the shell."""
    for block in blocks(page, *SHELLS):
        for line in block.text.replace("\\\n", " ").splitlines():
            if found := COMMAND.search(re.sub(r"(^|\s)#.*", "", line)):
                text = re.sub(r"\$\(.*?\)|\$\{\{.*?\}\}", "$VALUE", found[1])
                if line[: found.start(1)].count("'") % 2:  # Inside a quoted script.
                    text = text.partition("'")[0]
                words = shlex.split(text)
                yield list(takewhile(lambda word: not re.match(r"\d?>|[|&;]", word), words))


def parsed(words):
    command = GROUP.commands[words[0]]
    return command.make_context(words[0], words[1:]).params


def flags_of(name):
    return {flag for parameter in GROUP.commands[name].params for flag in parameter.opts}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_and_flags_exist(page):
    typed = sum(
        line.startswith("orchestrate ")
        for block in blocks(page, *SHELLS)
        for line in block.text.splitlines()
    )
    assert len(list(commands(page))) >= typed
    for words in commands(page):
        if not words[0].startswith("-"):
            parsed([re.sub(r"\$\{?\w+\}?", "1", word) for word in words])
    for name, rest in re.findall(r"`orchestrate ([a-z]+)([^`]*)`", prose(page)):
        assert set(re.findall(r"(?<= )--?[a-z][a-z-]*", rest)) <= {"--help", *flags_of(name)}


def test_make_targets_exist():
    targets = re.findall(r"^([\w-]+):", (REPOSITORY / "Makefile").read_text(), re.MULTILINE)
    text = "\n".join(page.read_text() for page in PAGES)
    named = set(re.findall(r"(?:^|`)make ([a-z-]+)(?=`|$| +[#A-Z])", text, re.MULTILINE))
    assert {"run", "test"} <= named <= set(targets)


class Reader:
    """Types a page's commands, in a folder where a kernel has passed and then failed."""

    def __init__(self, folder):
        self.folder = folder
        for name in ("suites", "examples"):
            (folder / name).symlink_to(REPOSITORY / name)
        self.runs, self.failed_id = [], None

    def make_history(self):
        orchestrate(self.folder, "init")
        for status in (0, 1):
            finished = orchestrate(self.folder, "run", "--no-ray", "--effort", "quick", "-j", "1")
            text = finished.text
            assert finished.status == status, text
            self.runs.append(RUN_NAME.search(text)[0])
            source = self.folder / "relu6.c"
            source.write_text(source.read_text().replace("> 6", "> 7"))
        self.failed_id = re.search(r"orchestrate repro (\S+)", text)[1]

    def type(self, words):
        words = self._confined(words)
        params = parsed(words)
        if words[0] in ("repro", "report", "diff", "history", "prune") or "--failed" in words:
            if not self.runs:
                self.make_history()
            words = self._with_real_names(words)
        if words[0] == "check":
            if find_backend("triton").missing():
                return
            words = self._with_real_files(words, params)
        if "suites" in params:
            words = self._shortened(words, params)
        finished = orchestrate(self.folder, *words)
        assert finished.status in (0, 1), f"{words}\n{finished.text}"
        assert "Traceback" not in finished.text, f"{words}\n{finished.text}"

    def _confined(self, words):
        """Nothing outside the folder is read or written, and there is one store."""
        words = [self._inside(word) if word.startswith(("/", "~")) else word for word in words]
        if "--store" in words:
            words[words.index("--store") + 1] = ".orchestrate"
        return words

    def _inside(self, path):
        return str(self.folder / path.rstrip("/").rpartition("/")[2])

    def _with_real_names(self, words):
        runs = iter(self.runs)
        words = [next(runs) if RUN_NAME.fullmatch(word) else word for word in words]
        return [self.failed_id if re.search(r"/b?float\d+/", word) else word for word in words]

    def _with_real_files(self, words, params):
        """The starter stands for the user's reference and candidates."""
        named = [params["reference"], *(params["candidates"] or ())]
        if not all((self.folder / each.partition(":")[0]).exists() for each in named):
            orchestrate(self.folder, "init", "--torch", "own")
            flags = words[1 + len(named) :]
            for flag in {"--example", "--workloads"} & set(flags):
                del flags[flags.index(flag) : flags.index(flag) + 2]
            own = ["own/model.py:add_rms_norm", "own/kernel.py:fused"][: len(named)]
            words = ["check", *own, "--example", "inputs", *flags]
        return self._shortened([*words, "--tier", "example"], {"suites": ()})

    def _shortened(self, words, params):
        """The same flags, over few enough cases to take seconds."""
        for suite in params["suites"] or ():
            is_bundled = (BUNDLED / f"{suite}.toml").exists() or suite.startswith("suites/")
            if is_bundled and SELECTION.isdisjoint(words):
                words = [*words, *ONE_SMALL_BUILD]
            elif suite == "full" and "--backend" not in words:
                words = [*words, "--backend", "c"]
            elif suite == "frameworks" and "--dtype" not in words:
                words = [*words, "--dtype", "float32"]
            elif not is_bundled and not (self.folder / suite).exists():  # It stands for the user's.
                orchestrate(self.folder, "init")
                words = ["suite.toml" if word == suite else word for word in words]
        savings = {"--no-ray": (), "--effort": ("quick",), "-j": ("1",), "--round-time": ("0.01",)}
        for flag, values in savings.items():
            if flag in flags_of(words[0]) and flag not in words:
                words = [*words, flag, *values]
        return words


def can_run_here(words):
    too_much = (*NEEDS_MORE_THAN_THIS_MACHINE, *NEEDS_AN_INTERRUPTED_RUN, "$")
    return not words[0].startswith("-") and not any(t in word for t in too_much for word in words)


@pytest.mark.parametrize(
    "page",
    [
        # The other pages take longer, and name suites of the optional back ends.
        pytest.param(page, marks=[] if page.parent == REPOSITORY else [pytest.mark.extras])
        for page in PAGES
        if any(map(can_run_here, commands(page)))
    ],
    ids=name_of,
)
def test_commands_run(tmp_path, page):
    reader = Reader(tmp_path)
    for words in filter(can_run_here, commands(page)):
        reader.type(words)
