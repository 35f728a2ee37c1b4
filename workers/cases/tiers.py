"""Sorts cases into tiers, by how far they are from the work that a kernel was written for."""

from workers.cases import edits
from workers.model.case import Inputs, Layout, Shape, Tier
from workers.model.function import WORKLOAD
from workers.ops.op import Op

ORDINARY_PROFILES = ("normal", "ties", "whole", "ones", "positive", "shifted")
"""The built-in profiles that have neither special values nor the ends of a dtype's range."""


def tier_of(op: Op, shape: Shape, is_given: bool, inputs: Inputs, layout: Layout) -> Tier:
    """`is_given` says whether the shape is an example's or a suite's own, or stands in for one."""
    if isinstance(inputs, str) and inputs.startswith(WORKLOAD) and layout == "contiguous":
        return "example"
    is_usual = not isinstance(inputs, str) or inputs == (op.profiles or ORDINARY_PROFILES)[0]
    is_ordinary = is_usual or inputs in (op.ordinary_profiles or ORDINARY_PROFILES)
    if edit := edits.edit_of(op, inputs):
        is_ordinary = edits.is_ordinary(*edit)
    if not is_ordinary or layout != "contiguous" or 0 in shape.sizes:
        return "extremes"
    if not is_given:
        return "shapes"
    return "example" if is_usual else "values"
