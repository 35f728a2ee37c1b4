"""Writing a suite from Python values."""

import json
from pathlib import Path

FEW_CASES = {"shapes": [[5], [17], [33]], "inputs": ["normal"], "layouts": ["contiguous"]}


def toml_value(value):
    if isinstance(value, dict):
        pairs = (f"{toml_value(key)} = {toml_value(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml_value, value))}]"
    if isinstance(value, str | bool | Path):
        return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", r"\u007f")
    return str(value)


def toml_table(heading, keys):
    return f"{heading}\n" + "".join(f"{key} = {toml_value(item)}\n" for key, item in keys.items())


def write_suite(folder, kernels, **defaults):
    """`kernels` has the keys of each kernel by its name. The default op is relu6."""
    tables = [toml_table("[defaults]", {"op": "relu6"} | defaults)]
    tables += [toml_table("[[kernel]]", {"name": name} | keys) for name, keys in kernels.items()]
    (folder / "suite.toml").write_text("\n".join(tables))
    return folder / "suite.toml"


def kernel_table(name, source, sizes, extra=""):
    """A relu6 kernel with one case of each size. `extra` is more keys, as TOML."""
    keys = FEW_CASES | {"name": name, "op": "relu6", "source": source}
    return toml_table("[[kernel]]", keys | {"shapes": [[n] for n in sizes]}) + f"{extra}\n"
