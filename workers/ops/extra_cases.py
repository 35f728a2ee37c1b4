"""Pairs of a shape and a profile that ops add to their generated cases."""

from collections.abc import Sequence

from workers.model.case import Inputs, Scalar, Shape

Cases = list[tuple[Shape, Inputs]]

LONG_ZEROS: Cases = [(Shape((1, 100_003)), "zeros")]
MANY_ALIKE_ROWS: Cases = [(Shape(sizes), "alike") for sizes in ((4_099, 8), (1_100, 37))]


def long_rows(*profiles: str) -> Cases:
    """Extra cases, for profiles that matter most where the worst-case bound is loose."""
    return [(Shape(sizes), profile) for sizes in ((6, 4_099), (4, 66_001)) for profile in profiles]


def split_rows(*profiles: str) -> Cases:
    """Extra cases for the path that a kernel takes when a row outgrows its registers or scratch."""
    return [(Shape((6, 8_201)), profile) for profile in ("special", *profiles)]


def varied(
    base: Sequence[int],
    sizes: Sequence[int],
    profiles: Sequence[str] = ("normal",),
    positions: Sequence[int] | None = None,
    **attrs: Scalar,
) -> Cases:
    """Extra cases in which each dim of `base`, or each of `positions`, takes each size in turn."""
    return [
        (Shape((*base[:position], size, *base[position + 1 :]), attrs=attrs), profile)
        for position in positions or range(len(base))
        for size in sizes
        for profile in profiles
    ]
