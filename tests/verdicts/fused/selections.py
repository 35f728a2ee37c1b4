"""Ops with integer and boolean tensors: routing, quantising, gathering and masking."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from arithmetic import narrow_sum, tiled_sum, tiles, whole_tiles


def router(logits, top_k):
    probabilities = F.softmax(logits, dim=-1, dtype=torch.float32)
    weights, experts = torch.topk(probabilities, top_k, dim=-1)
    weights = weights / weights.sum(dim=-1, keepdim=True)
    return weights.to(logits.dtype), experts


def router_example():
    return [torch.randn(12, 16), 2]


def router_softmax_of_chosen(logits, top_k):
    """Of tied experts, takes the last."""
    ordered, experts = logits.float().sort(dim=-1, stable=True)
    weights = ordered.flip(-1)[:, :top_k].softmax(-1)
    return weights.to(logits.dtype), experts.flip(-1)[:, :top_k].contiguous()


def _router(logits, top_k, *, strike=lambda p, best: p.scatter(1, best, -1.0), eps=0.0):
    left, weights, experts = logits.float().softmax(-1), [], []
    for _ in range(top_k):
        weight, best = left.max(-1, keepdim=True)
        weights.append(weight)
        experts.append(best)
        left = strike(left, best)
    return (torch.cat(weights, 1) / (sum(weights) + eps)).to(logits.dtype), torch.cat(experts, 1)


router_repeated_argmax = partial(_router)

router_strikes_ties = partial(_router, strike=lambda p, i: p.masked_fill(p == p.gather(1, i), -1))
router_repeats_expert = partial(_router, strike=lambda p, best: p.scatter(1, best, 0.0))
router_eps_in_sum = partial(_router, eps=1e-4)


def router_no_renormalisation(logits, top_k):
    weights, experts = logits.float().softmax(-1).topk(top_k)
    return weights.to(logits.dtype), experts


def quantise(x):
    scale = x.float().abs().amax(dim=-1, keepdim=True).clamp(min=1e-8) / 127
    return (x.float() / scale).round().clamp(-128, 127).to(torch.int8), scale


def quantise_example():
    return [torch.rand(6, 64)]


def _tiled_peak(x):
    peaks = [x[:, tile].abs().amax(-1, keepdim=True) for tile in tiles(x.shape[1])]
    return torch.stack(peaks).amax(0)


def _quantise(x, *, peak=_tiled_peak, to_whole=torch.round):
    largest = peak(x.float()).clamp(min=1e-8)
    codes = to_whole(x.float() * (127 / largest)).clamp(-128, 127)
    return codes.to(torch.int8), largest * (1 / 127)


quantise_reciprocal = partial(_quantise)
# Adding 1.5 · 2²³ leaves no bits for a fraction.
quantise_magic_number = partial(_quantise, to_whole=lambda x: (x + 12582912.0) - 12582912.0)

quantise_positive_peak = partial(_quantise, peak=lambda x: x.amax(-1, keepdim=True))
quantise_adds_half = partial(_quantise, to_whole=lambda x: (x + 0.5).trunc())
quantise_drops_tail = partial(
    _quantise, peak=lambda x: _tiled_peak(x[:, : whole_tiles(x.shape[1])])
)
quantise_rounds_twice = partial(_quantise, to_whole=lambda x: x.bfloat16().float().round())


def embedding_bag(table, indices, offsets):
    return F.embedding_bag(indices, table, offsets, mode="mean")


def embedding_bag_example():
    return [torch.randn(30, 12), torch.randint(0, 30, (160,)), torch.tensor([0, 3, 3, 10, 11, 20])]


def _members(indices, offsets):
    """A mask of [bags, indices]."""
    ends = torch.cat([offsets[1:], torch.tensor([len(indices)])])
    positions = torch.arange(len(indices))
    return (offsets[:, None] <= positions) & (positions < ends[:, None])


def embedding_bag_atomic_adds(table, indices, offsets):
    bags = torch.searchsorted(offsets.contiguous(), torch.arange(len(indices)), right=True) - 1
    sums = torch.zeros(len(offsets), table.shape[1]).index_add(0, bags, table.float()[indices])
    counts = torch.bincount(bags, minlength=len(offsets)).clamp(min=1)
    return (sums * counts.float().reciprocal()[:, None]).to(table.dtype)


def _masked_mean(rows, mask, add=tiled_sum, least=1):
    """The mean of [..., length, features] over the positions that [..., length] marks."""
    sums = add(torch.where(mask[..., None], rows, 0).mT)[..., 0]
    return sums / mask.sum(-1, keepdim=True).clamp(min=least)


def _embedding_bag(table, indices, offsets, *, members=_members, **how):
    return _masked_mean(table.float()[indices], members(indices, offsets), **how).to(table.dtype)


embedding_bag_tiled = partial(_embedding_bag)

embedding_bag_divides_by_zero = partial(_embedding_bag, least=0)
embedding_bag_loses_last_index = partial(
    _embedding_bag, members=lambda indices, offsets: F.pad(_members(indices[1:], offsets), (0, 1))
)


def embedding_bag_narrow_accumulator(table, indices, offsets):
    return _embedding_bag(table, indices, offsets, add=partial(narrow_sum, dtype=table.dtype))


def mean_pool(hidden, mask):
    summed = (hidden * mask.unsqueeze(-1)).sum(dim=1)
    return summed / mask.sum(dim=1, keepdim=True).clamp(min=1)


def mean_pool_example():
    return [torch.randn(4, 160, 12), torch.arange(160) < torch.tensor([[160], [97], [5], [130]])]


def mean_pool_tiled(hidden, mask):
    return _masked_mean(hidden.float(), mask).to(hidden.dtype)


def mean_pool_as_product(hidden, mask):
    shares = mask.float() / mask.sum(1, keepdim=True).clamp(min=1)
    return torch.bmm(shares[:, None], hidden.float())[:, 0].to(hidden.dtype)


def mean_pool_assumes_right_padding(hidden, mask):
    return mean_pool_tiled(hidden, torch.arange(mask.shape[1]) < mask.sum(1, keepdim=True))


def mean_pool_divides_by_zero(hidden, mask):
    return _masked_mean(hidden.float(), mask, least=0).to(hidden.dtype)


def mean_pool_narrow_accumulator(hidden, mask):
    add = partial(narrow_sum, dtype=hidden.dtype)
    return _masked_mean(hidden.float(), mask, add).to(hidden.dtype)


def greedy_token(logits, seen, penalty):
    penalised = torch.where(logits > 0, logits / penalty, logits * penalty)
    best = torch.where(seen, penalised, logits).max(dim=-1)
    return best.indices, best.values


def greedy_token_example():
    return [torch.rand(8, 48) * 10, torch.rand(8, 48) < 0.3, 1.3]


def _penalised(logits, seen, penalty):
    factors = torch.where(logits < 0, penalty, 1 / penalty)
    return logits.float() * torch.where(seen, factors, 1.0)


def _greedy_token(logits, seen, penalty, *, penalise=_penalised, start=-math.inf):
    scores = penalise(logits, seen, penalty)
    best, token = torch.full((len(logits),), start), torch.zeros(len(logits), dtype=torch.int64)
    for tile in tiles(logits.shape[1]):
        value, index = scores[:, tile].max(-1)
        token, best = torch.where(value > best, index + tile.start, token), best.maximum(value)
    return token, best.to(logits.dtype)


def greedy_token_last_of_ties(logits, seen, penalty):
    best, index = _penalised(logits, seen, penalty).flip(-1).max(-1)
    return logits.shape[1] - 1 - index, best.to(logits.dtype)


greedy_token_tiled = partial(_greedy_token)

greedy_token_max_from_zero = partial(_greedy_token, start=0.0)
greedy_token_always_divides = partial(
    _greedy_token, penalise=lambda x, seen, penalty: x.float() / torch.where(seen, penalty, 1.0)
)
