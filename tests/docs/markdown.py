"""The manual's pages, and the code in them."""

import re
from typing import NamedTuple

from tests.support import REPOSITORY

PAGES = [
    REPOSITORY / "README.md",
    REPOSITORY / "examples/README.md",
    *sorted(REPOSITORY.glob("docs/*.md")),
]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    place: str
    language: str
    text: str


def blocks(page, *languages):
    text = page.read_text()
    for found in FENCE.finditer(text):
        if found[2] in languages:
            line = text.count("\n", 0, found.start()) + 1
            code = re.sub(f"^{found[1]}", "", found[3], flags=re.MULTILINE)
            yield Block(f"{page.relative_to(REPOSITORY)}:{line}", found[2], code)


def all_blocks(*languages):
    return [block for page in PAGES for block in blocks(page, *languages)]


def prose(page):
    return FENCE.sub("", page.read_text())
