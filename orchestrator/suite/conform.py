"""Validates parsed TOML against the structs of `format`.

`msgspec.convert` would stop at the first mistake. This walk reports them all, and forgives letter
case and a single value for a list; what it returns converts without error.
"""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

from msgspec import inspect as types

from orchestrator.suite.format import KernelTable, SuiteFile
from orchestrator.suite.mistakes import Location, MistakeError, Mistakes, choose, folded, suggestion

INVALID: Any = object()
"""Stands for a value whose mistake has been recorded."""

MAX_VALUE_SHOWN = 60
MAX_KEYS_SHOWN = 7
_KINDS: dict[type, tuple[str, tuple[type, ...]]] = {
    types.BoolType: ("true or false", (bool,)),
    types.IntType: ("a whole number", (int,)),
    types.FloatType: ("a number", (int, float)),
    types.StrType: ("a string", (str,)),
    types.LiteralType: ("a string", (str,)),
    types.ListType: ("a list", (list,)),
    types.DictType: ("a table", (dict,)),
    types.StructType: ("a table", (dict,)),
}
_NEAR_KEYS = {
    "rtol": "tolerance",
    "atol": "tolerance",
    "file": "source",
    "path": "source",
    "src": "source",
    "function": "entry",
    "symbol": "entry",
    "cflags": "flags",
    "sizes": "shapes",
}
"""Common wrong keys that are not spelled like the right one."""

_type_info = cache(types.type_info)


def conform(value: Any, struct: type, location: Location, mistakes: Mistakes) -> Any:
    return _Validator(mistakes).value(value, _type_info(struct), location)


class _Validator:
    def __init__(self, mistakes: Mistakes) -> None:
        self.mistakes = mistakes

    def value(self, value: Any, expected: types.Type, location: Location) -> Any:
        options = list(_options(expected))
        try:
            for option in options:
                if isinstance(option, types.AnyType):
                    return value
                if type(value) in _KINDS[type(option)][1]:
                    return self.matching(value, option, location)
            for option in options:
                if isinstance(option, types.ListType):
                    item = self.value(value, option.item_type, location)
                    return item if item is INVALID else [item]
            wanted = " or ".join(dict.fromkeys(map(_described, options)))
            raise MistakeError(f"expected {wanted}, not {_excerpt(value)}")
        except MistakeError as mistake:
            self.mistakes.add(location, str(mistake))
            return INVALID

    def matching(self, value: Any, expected: types.Type, location: Location) -> Any:
        match expected:
            case types.StructType():
                return self.table(value, expected, location)
            case types.ListType(item_type=item_type):
                items = [self.value(item, item_type, location / i) for i, item in enumerate(value)]
                # One kernel's mistakes must not hide another's.
                independent = getattr(item_type, "cls", None) is KernelTable
                return INVALID if INVALID in items and not independent else items
            case types.DictType(value_type=item_type):
                table = {k: self.value(item, item_type, location / k) for k, item in value.items()}
                return INVALID if INVALID in table.values() else table
            case types.LiteralType(values=choices):
                return choose(value, map(str, choices), "value")
            case types.IntType() | types.FloatType():
                _check_range(value, expected)
            case types.StrType() if expected.min_length and not value.strip():
                raise MistakeError("it is empty")
            case types.StrType() if "\0" in value:
                raise MistakeError("it holds a NUL character")
        return value

    def table(self, value: dict[str, Any], expected: types.StructType, location: Location) -> Any:
        fields = {field.name: field for field in expected.fields}
        table: dict[str, Any] = {}
        for key, item in value.items():
            name = folded(key)
            if name in table:
                self.mistakes.add(location / key, f"`{name}` is given twice")
            elif name in fields:
                table[name] = self.value(item, fields[name].type, location / key)
            else:
                hint = _hint(name, list(fields))
                self.mistakes.add(location / key, f"unknown key `{key}`{hint}")
                # Its absence would only be reported as a second mistake.
                meant = hint.split("`")[1] if hint.endswith("`?") else ""
                if meant and meant not in map(folded, value):
                    table.setdefault(meant, INVALID)
        for field in expected.fields:
            if field.required and field.name not in table:
                self.mistakes.add(location, f"`{field.name}` is missing")
                table[field.name] = INVALID
        independent = expected.cls in (SuiteFile, KernelTable)
        return INVALID if INVALID in table.values() and not independent else table


def _described(expected: types.Type) -> str:
    if isinstance(expected, types.StructType) and len(expected.fields) <= MAX_KEYS_SHOWN:
        return f"a table with {', '.join(field.name for field in expected.fields)}"
    return _KINDS[type(expected)][0]


def _hint(name: str, fields: list[str]) -> str:
    if _NEAR_KEYS.get(name) in fields:
        return suggestion(_NEAR_KEYS[name], fields)
    if "kernel" in fields and name in KernelTable.__struct_fields__:
        return "; it belongs under [[kernel]] or [defaults]"
    if "op" in fields and name in SuiteFile.__struct_fields__:
        return "; it belongs at the top of the file, before any table"
    return suggestion(name, fields)


def _options(expected: types.Type) -> Iterator[types.Type]:
    if isinstance(expected, types.Metadata):
        yield from _options(expected.type)
    elif isinstance(expected, types.UnionType):
        for option in expected.types:
            yield from _options(option)
    elif not isinstance(expected, types.NoneType):
        yield expected


def _check_range(value: float, expected: types.IntType | types.FloatType) -> None:
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise MistakeError("the number does not fit 64 bits")
    if expected.ge is not None and not value >= expected.ge:
        raise MistakeError(f"it must be at least {expected.ge:,}, not {value}")
    if expected.gt is not None and not value > expected.gt:
        raise MistakeError(f"it must be more than {expected.gt:,}, not {value}")
    if expected.le is not None and not value <= expected.le:
        raise MistakeError(f"it can be at most {expected.le:,}, not {value}")


def _excerpt(value: Any) -> str:
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= MAX_VALUE_SHOWN else f"{text[:MAX_VALUE_SHOWN]}..."
