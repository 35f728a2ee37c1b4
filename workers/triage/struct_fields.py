"""Finds where the fields of a struct in a kernel's source disagree with those that it is passed.

As in `prototype`, only plainly written fields are understood, and no verdict depends on it.
"""

import re

import numpy as np

from workers.backends.arguments import as_number, without_comments
from workers.model.expressions import Expression, ExpressionError, Names
from workers.model.kernel import Kernel

_TYPES = {
    **{"int": "int32", "unsigned": "uint32", "unsigned int": "uint32", "uint": "uint32"},
    **{"long": "int64", "long long": "int64", "ptrdiff_t": "int64", "size_t": "uint64"},
    **{"short": "int16", "bool": "bool", "float": "float32", "double": "float64"},
    **{f"{u}int{bits}_t": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
_DECLARATION = re.compile(r"([\w\s]+?)\s*((?:\*\s*)?\b\w+(?:\s*,\s*\*?\s*\w+)*)")
_QUALIFIER = re.compile(r"\b(const|volatile|struct|(__)?restrict(__)?)\b|std::")


def field_mismatch(
    kernel: Kernel, parameter: str, argument: Expression, scope: Names
) -> str | None:
    """`parameter` is the C declaration in whose place `argument` is passed."""
    is_pointer = argument.wrapper == "pointer"
    struct = argument.members[0] if is_pointer else argument
    if struct.wrapper != "struct":
        return None
    if is_pointer != bool({"*", "&"} & set(parameter)):
        right = struct.text if is_pointer else f"pointer({struct.text})"
        return f"declares `{parameter}`, so pass `{right}`."
    name = (re.findall(r"\w+", _QUALIFIER.sub(" ", parameter)) or [""])[0]
    fields = _fields(kernel, name)
    if fields is None or any(member.wrapper for member in struct.members):
        return None
    if len(fields) != len(struct.members):
        return f"takes a `{name}` of {len(fields)} fields, but is passed {len(struct.members)}."
    for (field, wanted), member in zip(fields, struct.members, strict=True):
        try:
            given = as_number(member, member(scope)).ctype
        except ExpressionError:
            given = None
        if _layout(wanted) != _layout(given):
            bare = member.text.partition("(")[2][:-1] if member.cast else member.text
            advice = f"write `{wanted}({bare})`" if wanted and given else "check their order"
            return (
                f"takes a `{name}` whose `{field}` is {wanted or 'a pointer'}, but `{member.text}` "
                f"is passed as {given or 'a pointer'}; {advice}."
            )
    return None


def _layout(ctype: str | None) -> tuple[bool, int] | None:
    return None if ctype is None else (ctype.startswith("float"), np.dtype(ctype).itemsize)


def _fields(kernel: Kernel, name: str) -> list[tuple[str, str | None]] | None:
    """Each field's name and type, with None for a pointer. None unless all are understood."""
    text = without_comments(b"\n".join(kernel.files.values()).decode(errors="replace"))
    body = r"\s*\{([^{}]*)\}"
    found = re.search(rf"\bstruct\s+{name}{body}|\bstruct\b\s*\w*{body}\s*{name}\s*;", text)
    if not found:
        return None
    fields: list[tuple[str, str | None]] = []
    for line in filter(str.strip, _QUALIFIER.sub(" ", found[1] or found[2] or "").split(";")):
        if not (declared := _DECLARATION.fullmatch(line.strip())):
            return None
        for each in declared[2].split(","):
            ctype = _TYPES.get(" ".join(declared[1].split()))
            if "*" not in each and ctype is None:
                return None
            fields.append((each.strip(" *"), None if "*" in each else ctype))
    return fields
