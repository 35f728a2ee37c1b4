"""The key `same_as`: puts the kernel that it names inside the one that must equal it."""

from collections.abc import Mapping

from msgspec.structs import replace

from orchestrator.suite.draft import Draft
from orchestrator.suite.mistakes import MistakeError, choose
from workers.model.kernel import Kernel
from workers.ops import op_of


def read_same_as(draft: Draft, kernel: Kernel, kernels: Mapping[str, Kernel | None]) -> Kernel:
    """`kernels` has all of the run by name, with None for one that has mistakes."""
    if draft.table.same_as is None:
        return kernel
    with draft.at("same_as"):
        other = kernels[choose(draft.table.same_as, kernels, "kernel")]
        # A default reaches the kernel that it names too, and those of other ops.
        is_meant = draft.is_own("same_as") or (
            other and other is not kernel and _same_op(kernel, other)
        )
        if other and is_meant:
            return joined(kernel, other)
    return kernel


def joined(kernel: Kernel, other: Kernel) -> Kernel:
    """Raises `MistakeError` unless the two can be given the same cases."""
    if other is kernel:
        raise MistakeError(
            "it names this very kernel; `deterministic = true` compares its launches"
        )
    if not _same_op(kernel, other):
        ops = (op_of(each).name for each in (other, kernel))
        raise MistakeError("`{}` computes {}, and this kernel {}".format(other.name, *ops))
    for variant in kernel.variants:
        if all(variant.dtypes != each.dtypes for each in other.variants):
            raise MistakeError(
                f"`{other.name}` has no build in {variant.dtype}; add it to its `dtypes`"
            )
    return replace(kernel, same_as=replace(other, same_as=None, sanitize=False, coverage=False))


def _same_op(kernel: Kernel, other: Kernel) -> bool:
    first, second = op_of(kernel), op_of(other)
    return (first.name, first.signature) == (second.name, second.signature)
