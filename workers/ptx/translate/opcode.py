"""An opcode's modifiers. Each must be taken, so one that is not understood is never ignored."""

from collections.abc import Container

from workers.ptx.errors import Unsupported
from workers.ptx.syntax import TYPE_BITS


class Opcode:
    def __init__(self, text: str) -> None:
        self.text = text
        self.name, *self.left = text.split(".")

    def has(self, word: str) -> bool:
        return self.maybe((word,)) is not None

    def maybe(self, choices: Container[str]) -> str | None:
        """Takes the first modifier that is one of these."""
        for index, word in enumerate(self.left):
            if word in choices:
                return self.left.pop(index)
        return None

    def one_of(self, choices: Container[str]) -> str:
        word = self.maybe(choices)
        if word is None:
            raise self.unsupported()
        return word

    def type(self) -> str:
        return self.one_of(TYPE_BITS)

    def ignore(self, *prefixes: str) -> None:
        self.left = [word for word in self.left if not word.startswith(prefixes)]

    def done(self) -> None:
        if self.left:
            raise self.unsupported()

    def unsupported(self) -> Unsupported:
        return Unsupported(f"`{self.text}`")
