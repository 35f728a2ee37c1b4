"""Reads PTX. A module is only split into its parts, and a body is parsed when a kernel needs it.

A grammar library takes seconds over a large kernel, so statements are matched by expressions.
"""

import codecs
import math
import re
from dataclasses import dataclass, field

from workers.ptx.errors import InvalidPtx, Unsupported
from workers.ptx.operands import NAME, parse_integer, parse_operands
from workers.ptx.syntax import (
    TYPE_BITS,
    Address,
    Body,
    Function,
    Instruction,
    Operand,
    Position,
    Source,
    Variable,
)

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*(?s:.*?)\*/")
_TOP = re.compile(
    rf"""\s*(?:
        \.(?P<setting>version|target|address_size)\s(?P<value>[^\n]*)
      | \.file\s+(?P<number>\d+)\s+(?P<path>{_STRING})[^\n]*
      | \.section\s[^{{]*\{{[^}}]*\}}
      | \.pragma\s[^;]*;
      | \.alias\s+(?P<alias>{NAME})\s*,\s*(?P<original>{NAME})\s*;
      | (?:\.(?:visible|extern|weak|common)\s+)*(?:
            \.(?P<kind>entry|func)\b(?P<head>(?:\.pragma[^;]*;|[^;{{])*)(?P<end>[;{{])
          | (?P<variable>\.(?:global|const|shared|local|tex)\b[^;]*);
        )
      | (?P<done>\Z)
    )""",
    re.VERBOSE,
)
_HEAD = re.compile(rf"\s*(?:\(([^)]*)\))?\s*({NAME})\s*(?:\(([^)]*)\))?(.*)", re.DOTALL)
_DECLARATION = re.compile(r"\s*\.(\w+)\s*((?:\.[\w:]+(?:\([^)]*\))?\s*(?:\d\w*)?\s*)*)(.*)", re.S)
_DECLARATOR = re.compile(rf"\s*({NAME})\s*(?:<\s*(\d+)\s*>)?((?:\s*\[[^\]]*\])*)\s*")
_STATEMENT = re.compile(
    rf"""\s*(?:
        (?P<brace>[{{}}]) | \.loc\s(?P<loc>[^\n]*) | (?P<label>{NAME})\s*: | (?P<directive>\.[^;]*);
      | (?:@\s*(?P<guard>!?\s*{NAME})\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*); | ; | \Z
    )""",
    re.VERBOSE,
)
_POSITION = re.compile(r"(?:^|inlined_at)\s*(\d+)\s+(\d+)\s+(\d+)")
_BRACE = re.compile(r"[{}]")


def parse_module(text: str) -> Source:
    from_llvm = "LLVM NVPTX Back-End" in text[:200]
    text = text.lstrip("\ufeff").rstrip("\0")
    text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n") or " ", text)
    source = Source(0, from_llvm, {}, {}, {})
    settings: dict[str, str] = {}
    aliases = {}
    at, line = 0, 1
    while True:
        found = _TOP.match(text, at)
        if found is None:
            raise _unreadable(text[at:], line)
        end = found.end()
        if found["done"] is not None:
            break
        if found["setting"]:
            settings[found["setting"]] = found["value"].strip()
        elif found["path"]:
            path = codecs.escape_decode(found["path"][1:-1].encode(errors="replace"))[0]
            source.files[int(found["number"])] = path.decode(errors="replace")
        elif found["alias"]:
            aliases[found["alias"]] = found["original"]
        elif found["variable"]:
            declarators = _split_declaration(found["variable"].partition("=")[0], line)[2]
            for name in re.findall(rf"(?:^|,)\s*({NAME})", declarators):
                source.declarations[name] = found["variable"]
        elif found["kind"]:
            body_line = line + text.count("\n", at, end)
            body = None
            if found["end"] == "{":
                end = _closing_brace(text, end, body_line)
                body = text[found.end() : end - 1]
            function = _function(found["kind"], found["head"], body, body_line)
            if body is not None or function.name not in source.functions:
                source.functions[function.name] = function
        line += text.count("\n", at, end)
        at = end
    for alias, original in aliases.items():
        if original in source.functions:
            source.functions[alias] = source.functions[original]._replace(name=alias)
    target = re.search(r"(?:sm|compute)_(\d+)", settings.get("target", ""))
    if target is None:
        raise InvalidPtx("the PTX has no `.target`")
    if settings.get("address_size") != "64":
        raise Unsupported("32-bit addresses")
    return source._replace(architecture=int(target[1]))


def _unreadable(rest: str, line: int) -> InvalidPtx:
    start = rest.lstrip()
    line += rest.count("\n", 0, len(rest) - len(start))
    words = start[:60].partition("\n")[0].strip()
    return InvalidPtx(f"line {line} of the PTX cannot be read: `{words}`")


def _closing_brace(text: str, start: int, line: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    raise InvalidPtx(f"the function that begins on line {line} of the PTX never ends")


def _function(kind: str, head: str, body: str | None, line: int) -> Function:
    found = _HEAD.match(head)
    if found is None:
        raise _unreadable(head, line)
    results, parameters = (
        tuple(v for text in (part or "").split(",") if text.strip() for v in variables(text, line))
        for part in (found[1], found[3])
    )
    directives = {
        name: tuple(map(int, re.findall(r"\d+", numbers)))
        for name, numbers in re.findall(r"\.(\w+)([\d\s,]*)", found[4])
    }
    return Function(found[2], kind == "entry", results, parameters, directives, body, line)


def _split_declaration(text: str, line: int) -> tuple[str, str, str]:
    found = _DECLARATION.match(text)
    if found is None:
        raise _unreadable(text, line)
    return found[1], found[2], found[3]


def variables(text: str, line: int) -> list[Variable]:
    """What one declaration declares."""
    text, _, initialiser = text.partition("=")
    space, qualifiers, declarators = _split_declaration(text, line)
    qualifiers = qualifiers.partition(".ptr")[0]  # What follows describes the memory pointed to.
    words = re.findall(r"\.(\w+)", qualifiers)
    kind = next((word for word in words if word in TYPE_BITS), None)
    lanes = next((int(word[1]) for word in words if word in ("v2", "v4")), 1)
    if kind is None or (space == "reg" and lanes > 1):
        raise Unsupported(f"the declaration `{' '.join(text.split())}`")
    initial = tuple(item for part in re.split(r"[{},]", initialiser) if (item := part.strip()))
    asked = re.search(r"\.align\s*(\w+)", qualifiers)
    found = []
    try:
        alignment = max(parse_integer(asked[1]) if asked else 1, lanes * TYPE_BITS[kind] // 8)
        for declarator in declarators.split(","):
            if (parts := _DECLARATOR.fullmatch(declarator)) is None:
                raise ValueError(declarator)
            extents = [extent.strip() for extent in re.findall(r"\[([^\]]*)\]", parts[3])]
            count = lanes * math.prod(parse_integer(extent or "0") for extent in extents)
            names = [f"{parts[1]}{i}" for i in range(int(parts[2]))] if parts[2] else [parts[1]]
            shape = (space, kind, count or len(initial), alignment, initial)
            found += [Variable(name, *shape) for name in names]
    except ValueError:
        raise _unreadable(text, line) from None
    return found


@dataclass
class _Scope:
    start: int
    suffix: str
    renamed: dict[str, str] = field(default_factory=dict)

    def declare(self, name: str) -> str:
        self.renamed[name] = name + self.suffix
        return name + self.suffix


def parse_body(function: Function) -> Body:
    text, line = function.text or "", function.line
    body, scopes = Body(), [_Scope(0, "")]
    statements = body.statements
    source: tuple[Position, ...] = ()
    inlined_through: dict[Position, tuple[Position, ...]] = {}
    at, is_merged = 0, False
    while at < len(text):
        found = _STATEMENT.match(text, at)
        if found is None:
            raise _unreadable(text[at:], line)
        kind = found.lastgroup
        if kind == "operands":
            here = line + text.count("\n", at, found.start("opcode"))
            try:
                operands = parse_operands(found["operands"])
            except ValueError:
                raise Unsupported(f"`{found['opcode']}` with such operands") from None
            guard = found["guard"] and "".join(found["guard"].split())
            statements.append(
                Instruction(found["opcode"], operands, guard, here, source, is_merged)
            )
        elif kind == "loc":
            positions = [(int(f), int(n), int(c)) for f, n, c in _POSITION.findall(found["loc"])]
            is_merged = not (positions and positions[0][1])
            if not is_merged:
                callers = inlined_through.get(positions[1], positions[1:]) if positions[1:] else ()
                source = inlined_through[positions[0]] = (positions[0], *callers)
        elif kind == "label":
            statements.append(scopes[-1].declare(found["label"]))
        elif kind == "directive":
            _declare(body, scopes[-1], found["directive"], line)
        elif found["brace"] == "{":
            scopes.append(_Scope(len(statements), f"@{at}"))
        elif kind == "brace":
            if len(scopes) == 1:
                raise _unreadable(text[at:], line)
            _close(body, scopes.pop())
        line += text.count("\n", at, found.end())
        at = found.end()
    return body


def _declare(body: Body, scope: _Scope, text: str, line: int) -> None:
    word = re.split(r"[^\w]", text[1:], maxsplit=1)[0]
    if word in ("branchtargets", "callprototype", "calltargets"):
        if not body.statements or not isinstance(label := body.statements.pop(), str):
            raise _unreadable(text, line)
        if word == "branchtargets":
            body.jump_tables[label] = tuple(re.findall(NAME, text)[1:])
    elif word != "pragma":
        for variable in variables(text, line):
            name = scope.declare(variable.name)
            if word == "reg":
                body.registers[name] = variable.type
            else:
                body.variables[name] = variable._replace(name=name)


def _close(body: Body, scope: _Scope) -> None:
    """Gives the names that a pair of braces declares their unique forms, wherever they are used."""
    renamed = scope.renamed

    def named(name: str) -> str:
        if name[0] == "!":
            return "!" + named(name[1:])
        register, dot, part = name.partition(".")
        return renamed.get(register, register) + dot + part

    def rename(operand: Operand) -> Operand:
        if isinstance(operand, tuple):
            return tuple(map(rename, operand))
        if isinstance(operand, Address) and operand.base:
            return Address(named(operand.base), operand.offset)
        return named(operand) if isinstance(operand, str) else operand

    for statement in body.statements[scope.start :] if renamed else ():
        if isinstance(statement, Instruction):
            statement.operands = tuple(map(rename, statement.operands))
            statement.guard = statement.guard and named(statement.guard)
    for name in renamed.values():
        if name in body.jump_tables:
            body.jump_tables[name] = tuple(map(named, body.jump_tables[name]))
