"""The top-level declarations of CUDA sources, found from their brackets alone.

Macros are not expanded and conditions are not evaluated, so the result is a guess: whoever uses it
lets a compiler check what comes of it.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

_LITERAL = (
    r"""R"(?P<mark>\w*)\(.*?\)(?P=mark)"|"(?:\\.|[^"\\\n])*"|(?<!\d)'(?:\\.|[^'\\\n]){1,8}'"""
)
_NO_CODE = re.compile(rf"(?P<comment>//(?:\\\r?\n|[^\n])*|/\*.*?\*/)|{_LITERAL}", re.DOTALL)
_DIRECTIVE = re.compile(r"^(?:\xef\xbb\xbf)?[ \t]*#(?:\\\r?\n|[^\n])*|\A\xef\xbb\xbf", re.MULTILINE)
_DEFINE = re.compile(r"#\s*define\s+(\w+)(.*)", re.DOTALL)
_SCOPE = re.compile(r'\s*(?:(?:inline\s+)?namespace\b[\w\s:]*|extern\s*"+\s*)\{|\s*[};]')
# A macro that stands for whole declarations needs no semicolon after it.
_MACRO_CALL = re.compile(r"\s*[A-Z][A-Z\d_]*\s*\(\s*\)")
_ATTRIBUTE = re.compile(r"\b(?:__\w+__|alignas|decltype)\s*\(\s*\)")
_TYPE = re.compile(r"\b(?:struct|class|union|enum|typedef|using|namespace)\b|=")
_DECLARED = re.compile(
    r"\b(?:struct|class|union)\s+(\w+)|(?<!:)\b([A-Za-z_]\w*)\s*(?=[=\[;,{(]|:(?!:))"
)
_OF_TORCH = {"C10_HOST_DEVICE": {"__host__", "__device__"}, "C10_DEVICE": {"__device__"}}
ON_DEVICE = frozenset(("__global__", "__device__", "__constant__", "__shared__", "__managed__"))


@dataclass(frozen=True, eq=False)
class Declaration:
    path: str
    start: int
    end: int
    body: int
    """Where its first brace is, or else its end."""
    is_function: bool
    names: frozenset[str]
    """What it may declare."""
    words: frozenset[str]
    """Its identifiers, and those of the macros among them."""
    marks: frozenset[str]
    """The same, but not those in a function's body."""


class Sources:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.texts = {path: text.decode("latin-1") for path, text in files.items()}
        self._macros = {name: set(words) for name, words in _OF_TORCH.items()}
        self.code: dict[str, str] = {}
        """Each text with spaces for comments and directives, and only quotes for its literals."""
        for path, text in self.texts.items():
            plain = without_comments(text)
            for directive in _DIRECTIVE.findall(plain):
                if found := _DEFINE.search(directive):
                    self._macros.setdefault(found[1], set()).update(re.findall(r"\w+", found[2]))
            self.code[path] = _DIRECTIVE.sub(lambda found: spaces(found[0]), plain)
        self.declarations = [each for path in files for each in self._split(path)]

    def needed_by(
        self, roots: Iterable[Declaration], may_keep: Callable[[Declaration], bool], words: set[str]
    ) -> set[Declaration]:
        """The roots, and those that may be kept and that they or `words` name, however deeply."""
        kept: set[Declaration] = set()
        new = list(roots)
        while True:
            kept.update(new)
            words = words.union(*(each.words for each in new))
            others = (each for each in self.declarations if each not in kept and may_keep(each))
            if not (new := [each for each in others if not each.names.isdisjoint(words)]):
                return kept

    def without(self, path: str, spans: Iterable[tuple[int, int]]) -> str:
        """A text with spaces for the code in these spans. Lines, and directives, stay in place."""
        text, code = list(self.texts[path]), self.code[path]
        for start, end in spans:
            for at in range(start, end):
                if not code[at].isspace():
                    text[at] = " "
        return "".join(text)

    def only(self, path: str, kept: set[Declaration]) -> str:
        others = (each for each in self.declarations if each.path == path and each not in kept)
        return self.without(path, ((each.start, each.end) for each in others))

    def _expanded(self, code: str) -> frozenset[str]:
        words: set[str] = set()
        new = set(re.findall(r"\w+", code))
        while new:
            words |= new
            new = {word for macro in new for word in self._macros.get(macro, ())} - words
        return frozenset(words)

    def _split(self, path: str) -> Iterator[Declaration]:
        code, start = self.code[path], 0
        while start < len(code):
            if scope := _SCOPE.match(code, start):
                start = scope.end()
                continue
            end, body, outline = _end_of(code, start)
            is_function = _is_function(outline)
            names = {a or b for a, b in _DECLARED.findall(_ATTRIBUTE.sub("", outline))}
            words = self._expanded(code[start:end])
            if not is_function and "enum" in outline.split():
                names |= words
            marks = self._expanded(code[start:body]) if is_function else words
            yield Declaration(path, start, end, body, is_function, frozenset(names), words, marks)
            start = end


def spaces(text: str) -> str:
    return re.sub(r"[^\r\n]", " ", text)


def without_comments(text: str) -> str:
    """Of the same length, with spaces for comments, and nothing but quotes in a literal."""
    return _NO_CODE.sub(
        lambda found: re.sub(r"[^\r\n]", " " if found["comment"] else '"', found[0]), text
    )


def _is_function(outline: str) -> bool:
    head, parenthesis, _ = _ATTRIBUTE.sub("", outline).partition("(")
    head = re.sub(r"(?s)\btemplate\s*<.*?>(?![^<]*>)|\boperator\b.*", "", head)
    return bool(parenthesis) and not _TYPE.search(head)


def _end_of(code: str, start: int) -> tuple[int, int, str]:
    """A declaration's end, its first brace, and its text with nothing inside any bracket."""
    depth, body, outline, after = 0, 0, "", start
    for found in re.compile(r"[][(){};]").finditer(code, start):
        mark = found[0]
        if not depth:
            outline += code[after : found.end()]
            body = body or found.start() * (mark == "{")
        depth += (mark in "([{") - (mark in ")]}")
        after = found.end()
        if depth > 0:
            continue
        outline += mark * (mark != ";")
        is_macro = _MACRO_CALL.fullmatch(outline) and re.match(r"[ \t\r]*\n\s*[^\s{]", code[after:])
        if mark == ";" or is_macro or (mark == "}" and _is_function(outline)):
            return after, body or after, outline
    return len(code), len(code), ""
