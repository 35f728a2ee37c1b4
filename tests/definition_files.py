"""Small definitions, workloads and solutions, in the forms that the two harnesses write."""

import json
import textwrap


def tensors(**specs):
    """Each as "dtype axis axis", or "dtype -" for a Python number."""
    split = {name: text.split() for name, text in specs.items()}
    return {
        name: {"shape": None if axes == ["-"] else axes, "dtype": dtype}
        for name, (dtype, *axes) in split.items()
    }


def axes(**sizes):
    """None is a var axis, a number a const one, and a text an expression."""

    def axis(size):
        if isinstance(size, str):
            return {"type": "expr", "expression": size}
        return {"type": "var"} if size is None else {"type": "const", "value": size}

    return {name: axis(size) for name, size in sizes.items()}


def code(text):
    return "import torch\n" + textwrap.dedent(text)


NORM = {
    "name": "norm_h32",
    "op_type": "rmsnorm",
    "axes": axes(rows=None, hidden=32),
    "inputs": tensors(x="bfloat16 rows hidden", weight="bfloat16 hidden", eps="float32 -"),
    "outputs": tensors(y="bfloat16 rows hidden", rstd="float32 rows"),
    "reference": code("""
        def run(x, weight, eps):
            rstd = torch.rsqrt(x.float().pow(2).mean(-1) + eps)
            return x.float() * rstd[:, None] * weight.float(), rstd
        """),
}

PAGED_SUM = {
    "name": "paged_sum",
    "axes": axes(batch_size=None, num_pages=None, width=4, len_indptr=None, num_indices=None),
    "constraints": ["len_indptr == batch_size + 1", "num_indices == indptr[-1].item()"],
    "inputs": tensors(
        q="float32 batch_size width",
        cache="float32 num_pages width",
        indptr="int32 len_indptr",
        pages="int32 num_indices",
    ),
    "outputs": tensors(out="float32 batch_size width"),
    "reference": code("""
        def run(q, cache, indptr, pages):
            assert indptr[-1].item() == len(pages)
            ends = indptr.tolist()
            rows = cache[pages.long()]
            return q + torch.stack([rows[a:b].sum(0) for a, b in zip(ends, ends[1:])])
        """),
}


def workload(uuid, sizes, **inputs):
    described = {
        name: value if isinstance(value, dict) else {"type": "scalar", "value": value}
        for name, value in inputs.items()
    }
    return {"uuid": uuid, "axes": sizes, "inputs": described}


def solution(definition, sources, entry="main.py::run", **spec):
    sources = {"main.py": code(sources)} if isinstance(sources, str) else sources
    language = {} if "languages" in spec else {"language": "python"}
    return {
        "name": "any",
        "definition": definition["name"],
        "author": "tests",
        "spec": {"target_hardware": ["LOCAL"], "entry_point": entry, **language, **spec},
        "sources": [{"path": path, "content": text} for path, text in sources.items()],
    }


def write_json(folder, files):
    """A list is written as JSON lines, and a text as it is."""
    for name, value in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        lines = value if isinstance(value, list) else [value]
        path.write_text(value if isinstance(value, str) else "\n".join(map(json.dumps, lines)))
