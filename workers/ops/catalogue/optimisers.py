"""One step of an optimiser. A kernel that updates its tensors declares `inplace`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workers.model.case import Shape
from workers.model.dtypes import Array
from workers.ops.derived import derived
from workers.ops.inputs import varied
from workers.ops.op import Attr, Domain, Draw

GRADIENT_EXPONENTS = {"normal": (-4, 0), "near_eps": (-10, -6), "fresh": (-9, 2)}
"""The range of log10 |gradient| in each of the op's own profiles."""


def _adamw(
    param: Any, grad: Any, exp_avg: Any, exp_avg_sq: Any, step: int, **settings: float
) -> tuple[Any, ...]:
    # As arrays they may be rounded first, which 1 − beta2 magnifies a thousand times.
    lr, beta1, beta2, eps, weight_decay = (
        np.ones_like(param, shape=()) * settings[name]
        for name in ("lr", "beta1", "beta2", "eps", "weight_decay")
    )
    exp_avg = beta1 * exp_avg + (1 - beta1) * grad
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * (grad * grad)
    size = np.sqrt(exp_avg_sq / (1 - beta2**step)) + eps
    update = exp_avg / (1 - beta1**step) / size
    return param * (1 - lr * weight_decay) - lr * update, exp_avg, exp_avg_sq


def _training(draw: Draw) -> Mapping[str, Array]:
    """Moments of the size that such gradients leave, and parameters small enough to show a step."""
    rng, shape = draw.rng, draw.shapes["param"]
    scale = 10 ** rng.uniform(*GRADIENT_EXPONENTS[draw.profile], shape)
    param, grad, exp_avg = rng.standard_normal((3, *shape))
    earlier = 0 if draw.profile == "fresh" else max(int(draw.attrs["step"]) - 1, 1)
    first, second = (1 - float(draw.attrs[beta]) ** earlier for beta in ("beta1", "beta2"))
    return {
        "param": param * rng.choice([0, 1e-3, 0.02, 0.02, 1], shape),
        "grad": grad * scale * (rng.random(shape) < 0.9),
        "exp_avg": exp_avg * scale * first / 2,
        "exp_avg_sq": rng.uniform(0.3, 2, shape) * scale**2 * second,
    }


OPS = [
    derived(
        name="adamw",
        signature="param[n], grad[n], exp_avg[n], exp_avg_sq[n] -> "
        "new_param[n], new_exp_avg[n], new_exp_avg_sq[n]",
        summary="m = beta1·exp_avg + (1 − beta1)·grad; v = beta2·exp_avg_sq + (1 − beta2)·grad²; "
        "param·(1 − lr·weight_decay) − lr·m / (1 − beta1^step) / (√(v / (1 − beta2^step)) + eps)",
        attrs={
            "lr": Attr(1e-3, others=(0.1,)),
            "beta1": Attr(0.9, others=(0.0,)),
            "beta2": Attr(0.999, others=(0.95,)),
            "eps": Attr(1e-8, others=(1e-3,)),
            "weight_decay": Attr(0.1, others=(0.0,)),
            "step": Attr(3, others=(1, 100, 2_000, 65_537)),
        },
        where=("step > 0", "0 <= beta1 < 1 and 0 <= beta2 < 1"),
        domains={"exp_avg_sq": Domain(low=0)},
        reference=_adamw,
        rounds_steps=False,
        profiles=(*GRADIENT_EXPONENTS, "special", "wide"),
        own_profiles=dict.fromkeys(GRADIENT_EXPONENTS, _training),
        ordinary_profiles=tuple(GRADIENT_EXPONENTS),
        shapes=[Shape((203,))],
        extra_cases=[
            *varied((1,), (0, 1, 2, 3, 7, 8, 9, 31, 32, 33, 255, 256, 1_023, 1_025, 4_099, 66_001)),
            *varied((1,), (64,), ("fresh",), step=1, lr=0.1),
        ],
        timed_sizes=(2**20,),
    ),
]
