"""What `"type": "random"` means for a float input, in each of the two harnesses.

FlashInfer-Bench draws from the standard normal. SOL-ExecBench does too, unless the name or the
description says what the tensor is.
"""

import math
import re

import numpy as np

from workers.model.dtypes import DTYPES, Array
from workers.ops.functions.definitions.format import Problem
from workers.ops.signature import Sizes

FLOAT8_LIMIT = 2
DECAYS = {"A": (-1, -0.001), "A_log": (-5, -1), "g": (-5, 0), "A_cumsum": (-0.1, 0)}
MASKS = ("x_mask", "text_mask", "aspect_ratio_mask", "drop_mask", "attention_mask")
SAYS_BINARY = re.compile(r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked")


def random_floats(problem: Problem, name: str, shape: Sizes, rng: np.random.Generator) -> Array:
    spec = problem.definition.inputs[name]
    normal = np.asarray(rng.standard_normal(shape, np.float32))
    if DTYPES[spec.dtype].size == 1:
        return np.asarray(normal.clip(-FLOAT8_LIMIT, FLOAT8_LIMIT))
    if name == "probs" and problem.definition.op_type == "sampling":
        return _softmax(normal)
    if not problem.draws_by_name or not normal.size:
        return normal
    about = (spec.description or "").lower()
    return np.asarray(_by_name(name, about, normal, DTYPES[spec.dtype].largest, rng))


def _by_name(
    name: str, about: str, normal: Array, largest: float, rng: np.random.Generator
) -> Array:
    shape = normal.shape
    if norm := re.fullmatch(r"(?:.*norm\d*)_(weight|bias)", name):
        return np.full(shape, float(norm[1] == "weight"))
    is_causal = name in ("attention_mask", "causal_mask") or _says(
        about, "attention mask", "causal"
    )
    if is_causal and len(shape) > 1 and shape[-1] == shape[-2]:
        return np.triu(np.full(shape, -largest), 1)
    if name in MASKS or (name.endswith("_mask") and SAYS_BINARY.search(about)):
        return (normal > 0).astype(np.float32)
    if wave := re.fullmatch(r"(cos|sin)(?:_cached)?|rope_(cos|sin)", name):
        return np.asarray(getattr(np, wave[1] or wave[2])(normal.clip(-math.pi, math.pi)))
    if re.fullmatch(r"(.*_)?(r?std|var|variance)\d*", name):
        return np.asarray(np.abs(normal) + 0.1)
    if name in DECAYS:
        decay = rng.uniform(*DECAYS[name], shape)
        return decay.cumsum(-1) if name == "A_cumsum" and shape else decay
    is_shares = name in ("attn_weights", "attention_weights", "routing_weights")
    if is_shares or _says(about, "softmax", "output"):
        return _softmax(normal)
    if len(shape) > 1 and re.fullmatch(r"(weight|.*_(weights?|projs?|weight_matrix))\d*", name):
        return normal / np.float32(math.sqrt(shape[-1]))
    return normal


def _says(about: str, *phrases: str) -> bool:
    return all(phrase in about for phrase in phrases)


def _softmax(logits: Array) -> Array:
    powers = np.exp(logits)
    return np.asarray(powers / powers.sum(-1, keepdims=True) if logits.ndim else 1.0)
