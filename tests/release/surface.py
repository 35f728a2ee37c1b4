"""Prints the public surface as JSON: each name, with what it offers. Uses only public names."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import orchestrator
import orchestrator.backend


def command(*args):
    line = [sys.executable, "-m", "orchestrator", *args]
    return subprocess.run(line, capture_output=True, text=True, check=True).stdout


def parameters(function):
    """Each with its position if it has one, and whether it may be left out."""
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name in ("self", "cls"):
            continue
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield "*" if each.kind is each.VAR_POSITIONAL else "**"
            continue
        yield each.name
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{each.name} at {position}"
        if each.default is not each.empty:
            yield f"{each.name} optional"


def members(kind):
    names = set(getattr(kind, "__struct_fields__", ()))
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    for base in kind.__mro__:
        if base.__module__ != "builtins":
            names |= {*vars(base), *inspect.get_annotations(base)}
    return sorted(name for name in names if name == "__call__" or not name.startswith("_"))


def python_names():
    found = {}
    for module in (orchestrator, orchestrator.backend):
        found[module.__name__] = list(module.__all__)
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(thing):
                found[f"{path}()"] = list(parameters(thing))
            elif inspect.isclass(thing):
                found[path] = members(thing)
                for member in found[path]:
                    if inspect.isfunction(method := getattr(thing, member, None)):
                        found[f"{path}.{member}()"] = list(parameters(method))
    return found


def flags(text):
    spellings = re.findall(r"^  (-[\w-]+(?:(?:, | / )-[\w-]+)*)", text, re.MULTILINE)
    return [flag for each in spellings for flag in re.split(", | / ", each)]


def commands():
    top = command("--help")
    names = re.findall(r"^  (\w[\w-]*)  ", top.partition("Commands:")[2], re.MULTILINE)
    with ThreadPoolExecutor(2) as pool:
        helps = list(pool.map(lambda name: command(name, "--help"), names))
    each = {f"orchestrate {name}": flags(text) for name, text in zip(names, helps, strict=True)}
    return {"orchestrate": names + flags(top)} | each


def suite_keys():
    """Paths such as `kernel.xfail.reason`, whatever the schema calls its definitions."""
    schema = json.loads(command("schema"))

    def walk(node, path):
        if not isinstance(node, dict):
            return
        if "$ref" in node:
            target = schema
            for part in node["$ref"].split("/")[1:]:
                target = target[part]
            if node["$ref"] not in open_references:
                open_references.append(node["$ref"])
                yield from walk(target, path)
                open_references.pop()
        for key, child in node.get("properties", {}).items():
            yield ".".join([*path, key])
            yield from walk(child, [*path, key])
        choices = [each for word in ("anyOf", "oneOf", "allOf") for each in node.get(word, ())]
        for child in (*choices, node.get("items"), node.get("additionalProperties")):
            yield from walk(child, path)

    open_references = []
    return {"suite keys": sorted(set(walk(schema, [])))}


if __name__ == "__main__":
    surface = python_names() | commands() | suite_keys()
    lines = (f" {json.dumps(name)}: {json.dumps(offers)}" for name, offers in surface.items())
    print("{\n" + ",\n".join(lines) + "\n}")
