"""The steps of GPU kernels, right and wrong, imitated on float32 tensors.

No loop makes more than a fixed number of passes, so that a long dim stays cheap.
"""

import torch

LOG2E = 1.4426950408889634


def floats(*tensors):
    return [tensor.float() for tensor in tensors]


def tiles(size, least=16, most=8):
    """Slices that cover a dim: at most `most` of them, each a multiple of `least` wide."""
    width = least * max(-(-size // (least * most)), 1)
    return [slice(start, min(start + width, size)) for start in range(0, max(size, 1), width)]


def whole_tiles(size):
    """Where a loop that forgets its tail ends. Its first tile is masked, so short dims work."""
    return size if size < 16 else size - size % 16


def rounded(x, dtype):
    """Rounds the values, and leaves the gradient in float32."""
    return x + (x.to(dtype).float() - x).detach()


def cut_to_tf32(x):
    return (x.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)


def tiled_sum(x):
    return sum(x[..., tile].sum(-1, keepdim=True) for tile in reversed(tiles(x.shape[-1])))


def narrow_sum(x, dtype):
    """Wrong: the accumulator has the storage type."""
    total = 0.0
    for tile in tiles(x.shape[-1], least=1, most=256):
        total = rounded(total + x[..., tile].sum(-1, keepdim=True), dtype)
    return total


# Each product is a @ b.T, in a kernel whose tensors are stored as `dtype`.


def product(a, b, dtype):
    return a @ b.mT


def split_k_product(a, b, dtype):
    return sum(a[..., tile] @ b[..., tile].mT for tile in reversed(tiles(a.shape[-1])))


def narrow_product(a, b, dtype):
    """Wrong: the accumulator has the storage type."""
    total = 0.0
    for tile in tiles(a.shape[-1], least=1, most=256):
        total = rounded(total + a[..., tile] @ b[..., tile].mT, dtype)
    return total


def tf32_product(a, b, dtype):
    """Wrong for float32 tensors."""
    return cut_to_tf32(a) @ cut_to_tf32(b).mT


def tailless_product(a, b, dtype):
    """Wrong unless k % 16 == 0."""
    end = whole_tiles(a.shape[-1])
    return a[..., :end] @ b[..., :end].mT


# Each of these gives the mean and the variance along the last dim.


def two_pass_moments(x):
    mean = tiled_sum(x) / x.shape[-1]
    return mean, tiled_sum((x - mean).square()) / x.shape[-1]


def welford_moments(x):
    count, mean, squares = 0, 0.0, 0.0
    for tile in tiles(x.shape[-1]):
        part = x[..., tile]
        size, part_mean = part.shape[-1], part.mean(-1, keepdim=True)
        share, step = size / max(count + size, 1), part_mean - mean
        squares = squares + (part - part_mean).square().sum(-1, keepdim=True)
        if count:
            squares = squares + step * step * (count * share)
        count, mean = count + size, mean + step * share
    return mean, squares / count


def raw_moments(x):
    """Wrong where the mean is large: E[x²] − E[x]² cancels."""
    mean = x.mean(-1, keepdim=True)
    return mean, (x.square().mean(-1, keepdim=True) - mean * mean).clamp(min=0)


def unbiased_moments(x):
    """Wrong: divides by k − 1."""
    mean = x.mean(-1, keepdim=True)
    return mean, (x - mean).square().sum(-1, keepdim=True) / max(x.shape[-1] - 1, 1)


# Each of these gives log(sum(exp(x))) along the last dim.


def online_logsumexp(x):
    peak, total = torch.full_like(x[..., :1], torch.finfo(x.dtype).min), 0.0
    for tile in tiles(x.shape[-1]):
        new_peak = torch.maximum(peak, x[..., tile].detach().amax(-1, keepdim=True))
        terms = torch.exp2((x[..., tile] - new_peak) * LOG2E)
        total = total * torch.exp2((peak - new_peak) * LOG2E) + terms.sum(-1, keepdim=True)
        peak = new_peak
    return peak + total.log()


def plain_logsumexp(x):
    return x.logsumexp(-1, keepdim=True)


def naive_logsumexp(x):
    """Wrong past ±88: the maximum is not subtracted."""
    return x.exp().sum(-1, keepdim=True).log()


def tailless_logsumexp(x):
    """Wrong unless k % 16 == 0."""
    return x[..., : whole_tiles(x.shape[-1])].logsumexp(-1, keepdim=True)
