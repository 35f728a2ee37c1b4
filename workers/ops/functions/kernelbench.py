"""A KernelBench problem: a file with `Model`, `get_inputs` and `get_init_inputs`.

Its sizes are integers in its text. Each is replaced by a lookup, and the file is run again for each
setting, so that whatever it computes from a size follows.
"""

import ast
import math
import re
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePosixPath
from types import ModuleType
from typing import Any

import numpy as np

from workers.model.function import FunctionSource
from workers.ops.functions import calls
from workers.ops.functions.reference import Call, Reference, Variables, new_name
from workers.ops.functions.tensors import BadReference
from workers.system.files import unpack

NEEDED = ("Model", "get_inputs", "get_init_inputs")
LOOKUP = "__sizes__"
LEAST_SIZE = 8
"""A smaller number that shapes no input is a setting of the model, such as a number of groups."""
SETTING = re.compile(r"kernel|stride|pad|dilat|window|patch|pool|layers|blocks|^dim$", re.I)


class _Lookups(ast.NodeTransformer):
    """Replaces the integers that are assigned to names, and the large ones in `get_inputs`."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.read_by_classes: set[str] = set()

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        parameters = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        self.read_by_classes |= names - parameters
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return self.generic_visit(node) if node.name in NEEDED else node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = self._assigned(node.targets[0], node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.value = node.value and self._assigned(node.target, node.value)
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        is_large = type(node.value) is int and node.value >= LEAST_SIZE
        return self._lookup(f"size{len(self.sizes)}", node) if is_large else node

    def _assigned(self, target: ast.expr, value: ast.expr) -> ast.expr:
        if isinstance(value, ast.Tuple | ast.List):
            names = [ast.Name(f"{ast.unparse(target)}_{at}") for at in range(len(value.elts))]
            targets = getattr(target, "elts", names)
            value.elts = list(map(self._assigned, [*targets, *names], value.elts))
            return value
        arithmetic = ast.Constant | ast.BinOp | ast.operator
        if all(isinstance(each, arithmetic) for each in ast.walk(value)):
            return self._lookup(ast.unparse(target), value)
        changed: ast.expr = self.visit(value) if isinstance(value, ast.Call) else value
        return changed

    def _lookup(self, wanted: str, node: ast.expr) -> ast.expr:
        value = eval(compile(ast.Expression(node), "<size>", "eval"))
        if type(value) is not int or value < 1:
            return node
        self.sizes[name := new_name(wanted, self.sizes)] = value
        return ast.copy_location(ast.parse(f"{LOOKUP}[{name!r}]", mode="eval").body, node)


class KernelBenchProblem(Reference):
    names_its_dims = makes_any_size = True
    most_work = 2**29

    def __init__(self, source: FunctionSource) -> None:
        super().__init__(source)
        path = source.reference.rpartition(":")[0]
        self.name = PurePosixPath(path).stem
        self._file = str(unpack(source.files) / path)
        lookups = _Lookups()
        tree = lookups.visit(ast.parse(source.files[str(PurePosixPath(path))], self._file))
        self._code = compile(tree, self._file, "exec", dont_inherit=True)
        self.variables = self._given = lookups.sizes
        self._globals = lookups.read_by_classes & self._given.keys()
        self._load = lru_cache(maxsize=2)(self._load_anew)

    def sort_variables(self) -> None:
        """Keeps the sizes of inputs and of layers, and leaves the model's settings as they are."""
        inputs, parameters = self._shapes(self._given)
        kept, followers = {}, []
        for name, size in self._given.items():
            other_inputs, others = inputs, parameters
            with suppress(Exception):
                other_inputs, others = self._shapes({name: 2 * size})
            is_size = size >= LEAST_SIZE and not SETTING.search(name)
            if others.keys() == parameters.keys() and (other_inputs != inputs or is_size):
                kept[name] = size
                followers += [name] if (other_inputs, others) == (inputs, parameters) else []
        self.variables, self.followers = kept, followers

    def _shapes(self, variables: Variables) -> tuple[dict[str, Any], dict[str, Any]]:
        try:
            call = self.call(variables, on_meta=True)
        except RuntimeError:  # It reads a value while it makes its layers.
            call = self.call(variables)
        shapes = {name: tensor.shape for name, tensor in call.tensors.items()}
        own = {name: shapes.pop(name) for name in call.keys}
        return shapes, own

    def call(self, variables: Variables, on_meta: bool = False) -> Call:
        return self._load(tuple(variables.items()), on_meta)[1]

    def inputs(
        self,
        variables: Variables,
        rng: np.random.Generator,
        on_meta: bool = False,
        limit: float = math.inf,
    ) -> dict[str, Any]:
        module, call = self._load(tuple(variables.items()), on_meta)
        if not on_meta:
            with self.running(), calls.seeded(int(rng.integers(2**32))):
                call = Call(call.function, module.get_inputs())
        return dict(call.tensors)

    def _load_anew(
        self, variables: tuple[tuple[str, int], ...], on_meta: bool
    ) -> tuple[ModuleType, Call]:
        module = sys.modules[f"_problem_{id(self)}"] = ModuleType(f"_problem_{id(self)}")
        vars(module).update({LOOKUP: self._given | dict(variables), "__file__": self._file})
        with self.running(on_meta), calls.seeded(calls.SEED):
            exec(self._code, vars(module))
            if missing := [name for name in NEEDED if not hasattr(module, name)]:
                raise BadReference(f"a KernelBench problem needs `{missing[0]}`, and it has none")
            init = list(module.get_init_inputs())
            with calls.seeded(calls.SEED):
                model = module.Model(*init)
            call = Call(model, module.get_inputs(), init)
        sizes = vars(module)[LOOKUP]
        call.global_sizes = {name: (self._given[name], sizes[name]) for name in self._globals}
        return module, call
