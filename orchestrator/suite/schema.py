"""The JSON Schema of suite files, made from the structs that validate them."""

import json
from typing import Any

import msgspec

from orchestrator.suite.contracts import SYNONYMS
from orchestrator.suite.format import SuiteFile
from workers.backends import BUILT_IN, find_backend
from workers.cases.edits import EDITS
from workers.cases.profiles import PROFILES
from workers.formats.built_in import DECLARATIONS
from workers.model.dtypes import SPELLINGS
from workers.ops import all_ops

Schema = dict[str, Any]

_NOTES = ("description", "default")


def schema_text() -> str:
    _, tables = msgspec.json.schema_components([SuiteFile])
    tables = {name: _table(table) for name, table in tables.items()}
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A suite of kernels for orchestrate",
        **tables.pop(SuiteFile.__name__),
        "definitions": tables | {name: {"anyOf": forms} for name, forms in _names().items()},
    }
    return json.dumps(schema, indent=1).replace("#/$defs/", "#/definitions/") + "\n"


def _table(table: Schema) -> Schema:
    return {
        "type": "object",
        "properties": {key: _as_written(value) for key, value in table["properties"].items()},
        "required": table["required"],
        "additionalProperties": False,
    }


def _as_written(schema: Schema) -> Schema:
    """Adapts a schema to suites: no null, a single value for a list, and names for editors."""
    options: list[Schema] = []
    notes = {key: schema[key] for key in _NOTES if schema.get(key) not in (None, [], {}, "")}
    rest = {key: value for key, value in schema.items() if key not in (*_NOTES, "title")}
    if "title" in schema:
        options = [{"$ref": f"#/$defs/{schema['title']}"}]
    elif "anyOf" in schema:
        for option in (_as_written(each) for each in schema["anyOf"] if each != {"type": "null"}):
            notes |= {key: option.pop(key) for key in _NOTES if key in option}
            options += option.get("anyOf", [option])
    elif "items" in schema:
        item = _as_written(schema["items"])
        options = [rest | {"items": item}, *item.get("anyOf", [item])]
    elif "additionalProperties" in schema:
        options = [rest | {"additionalProperties": _as_written(schema["additionalProperties"])}]
    elif "enum" in schema:
        options = _in_any_case(schema["enum"])
    else:
        options = [rest]
    return notes | _any_of(options)


def _any_of(options: list[Schema]) -> Schema:
    """An `anyOf` of the options, without repeats and with the bare types in one list."""
    types: list[str] = []
    others: list[Schema] = []
    for option in options:
        if set(option) == {"type"}:
            types += option["type"] if isinstance(option["type"], list) else [option["type"]]
        elif option not in others:
            others.append(option)
    if types := list(dict.fromkeys(types)):
        others.append({"type": types if len(types) > 1 else types[0]})
    return others[0] if len(others) == 1 else {"anyOf": others}


def _names() -> dict[str, list[Schema]]:
    """For each title that `format` gives a string, what that string may be."""
    closed = {"dtype": list(SPELLINGS)} | {
        key: [word for name, more in values.items() for word in (name, *more)]
        for key, values in SYNONYMS.items()
    }
    # Users and third parties add to these, so any string is valid.
    offered = {"op": sorted(all_ops()), "backend": list(BUILT_IN), "profile": [*PROFILES, *EDITS]}
    offered["device_kind"] = sorted({k for name in BUILT_IN for k in find_backend(name).runs_on})
    names = {title: _in_any_case(words) for title, words in closed.items()}
    own_format: Schema = {"type": "string", "pattern": r"\.py:\w+$"}
    names["storage"] = [*_in_any_case([*SPELLINGS, *DECLARATIONS]), own_format]
    return names | {title: [{"enum": each}, {"type": "string"}] for title, each in offered.items()}


def _in_any_case(names: list[str]) -> list[Schema]:
    either = ("".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in name) for name in names)
    return [{"enum": names}, {"type": "string", "pattern": f"^({'|'.join(either)})$"}]
