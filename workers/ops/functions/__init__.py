"""Any function or module as an op, from its reference and one example.

The driver runs `inference` once, and ships its findings as a `FunctionSpec`, which `op` turns into
an op. `calls` is the candidate's side.
"""

from workers.model.function import FunctionSpec


def modules_for(spec: FunctionSpec) -> list[str]:
    """The slow imports of its cases, which a process can make once for all of its children."""
    own = ["workers.ops.functions.torch_counting", "workers.ops.graph.aten"]
    return ["workers.cases.from_example", *(own if spec.framework == "torch" else [])]
