"""Convolutions. The kernels of a module are modules with the same parameters."""

from functools import partial

import torch
import torch.nn.functional as F
from arithmetic import (
    cut_to_tf32,
    floats,
    raw_moments,
    rounded,
    split_k_product,
    two_pass_moments,
    unbiased_moments,
    welford_moments,
)
from torch import nn


def images_example():
    return [torch.randn(2, 4, 7, 6)]


def _by_channel(*vectors):
    return [vector.float()[:, None, None] for vector in vectors]


def _im2col(x, weight, padding):
    patches = F.unfold(x, 3, padding=padding).mT
    y = split_k_product(patches, weight.flatten(1), x.dtype).mT
    return y.unflatten(2, [size + 2 * padding - 2 for size in x.shape[2:]])


class ConvNorm(nn.Module):
    """Normalises by the statistics of the batch."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 8, 3, bias=False)
        self.norm = nn.BatchNorm2d(8, track_running_stats=False)

    def forward(self, x):
        return F.silu(self.norm(self.conv(x)))


class ConvNormTwoPass(ConvNorm):
    moments = staticmethod(two_pass_moments)

    def convolve(self, x):
        return _im2col(x.float(), self.conv.weight.float(), 0)

    def affine(self):
        return _by_channel(self.norm.weight, self.norm.bias)

    def forward(self, x):
        y = self.convolve(x)
        mean, variance = (m[..., None] for m in self.moments(y.transpose(0, 1).flatten(1)))
        weight, bias = self.affine()
        return F.silu((y - mean) * (torch.rsqrt(variance + 1e-5) * weight) + bias).to(x.dtype)


class ConvNormWelford(ConvNormTwoPass):
    moments = staticmethod(welford_moments)

    def convolve(self, x):
        return rounded(F.conv2d(x.float(), self.conv.weight.float()), x.dtype)


class ConvNormUnbiased(ConvNormTwoPass):
    moments = staticmethod(unbiased_moments)


class ConvNormRawMoments(ConvNormTwoPass):
    moments = staticmethod(raw_moments)


class ConvNormIgnoresAffine(ConvNormTwoPass):
    """Right for the parameters with which the module starts."""

    def affine(self):
        return 1.0, 0.0


class FrozenConvNorm(nn.Module):
    """Normalises by running statistics, as in inference."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8, eps=1e-3)
        self.norm.running_mean.normal_(0, 0.2)
        self.norm.running_var.copy_(torch.logspace(-3, 0, 8))
        self.eval()

    def forward(self, x):
        return F.relu(self.norm(self.conv(x)))


class FrozenConvNormFolded(FrozenConvNorm):
    eps = 1e-3

    def convolve(self, x, weight):
        return F.conv2d(x, weight, padding=1)

    def forward(self, x):
        norm = self.norm
        mean, variance = _by_channel(norm.running_mean, norm.running_var)
        gain, shift, bias = _by_channel(norm.weight, norm.bias, self.conv.bias)
        gain = gain * torch.rsqrt(variance + self.eps)
        y = self.convolve(x.float(), self.conv.weight.float() * gain[..., None])
        return F.relu(y + ((bias - mean) * gain + shift)).to(x.dtype)


class FrozenConvNormIm2col(FrozenConvNormFolded):
    def convolve(self, x, weight):
        return _im2col(x, weight, 1)


class FrozenConvNormDefaultEps(FrozenConvNormFolded):
    eps = 1e-5


class FrozenConvNormTf32(FrozenConvNormFolded):
    def convolve(self, x, weight):
        return F.conv2d(cut_to_tf32(x), cut_to_tf32(weight), padding=1)


class FrozenConvNormRowsWrap(FrozenConvNormFolded):
    """Right of a row's end it reads the next row's start, in place of padding."""

    def convolve(self, x, weight):
        padded = F.pad(x, (1, 1, 1, 1))
        padded[..., 1:-2, -1] = x[..., 1:, 0]
        return F.conv2d(padded, weight)


def causal_conv(x, weight, bias):
    channels, width = weight.shape
    y = F.conv1d(x, weight.unsqueeze(1), bias, padding=width - 1, groups=channels)
    return F.silu(y[..., : x.shape[-1]])


def causal_conv_example():
    return [torch.randn(2, 6, 24), torch.randn(6, 4) / 2, torch.randn(6)]


def _causal_conv(x, weight, bias, *, padding="constant"):
    wide, weight, bias = floats(x, weight, bias)
    windows = F.pad(wide, (weight.shape[1] - 1, 0), padding).unfold(-1, weight.shape[1], 1)
    y = (windows * weight[:, None]).sum(-1) + bias[:, None]
    return (y * y.sigmoid()).to(x.dtype)


def causal_conv_as_product(x, weight, bias):
    windows = F.pad(x.float(), (weight.shape[1] - 1, 0)).unfold(-1, weight.shape[1], 1)
    y = split_k_product(windows, weight.float()[:, None], x.dtype)[..., 0] + bias.float()[:, None]
    return F.silu(rounded(y, x.dtype)).to(x.dtype)


causal_conv_windows = partial(_causal_conv)

causal_conv_clamps_index = partial(_causal_conv, padding="replicate")


def causal_conv_no_halo(x, weight, bias):
    blocks = [x[..., tile] for tile in (slice(32), slice(32, None))]
    return torch.cat([_causal_conv(block, weight, bias) for block in blocks if block.numel()], -1)
