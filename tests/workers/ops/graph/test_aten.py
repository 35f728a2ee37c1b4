"""Every rule for torch: it finds torch's own value, admits torch's run, and refuses a wrong one."""
# ruff: noqa: E501

import ml_dtypes
import numpy as np
import pytest

from tests.workers.ops.graph.judging import analysed, passes, slightly_off
from workers.ops.graph import WHOLE_FUNCTION, UnusableReference

pytestmark = pytest.mark.extras
torch = pytest.importorskip("torch")
F = torch.nn.functional

# Each is an expression in x and y, of [4, 6, 8], and w, of [8, 8].
DIFFERENTIABLE = """
x * y + 0.3 - x / (y.abs() + 1)
torch.addcmul(x, x, y, value=0.3) + torch.lerp(x, y, 0.3) + torch.addcdiv(x, x, y.exp())
2 - x ** 2 + x ** 3 + 2 ** y + (y.abs() + 1) ** -0.75
x.exp() + x.expm1() + x.abs().log1p() + (y * y + 1).log() + (y * y + 1).rsqrt()
x.sin() * y.cos() + x.atan() + x.erf() + x.tanh() + y.sigmoid() + torch.atan2(x, y.exp())
F.gelu(x) + F.gelu(y, approximate="tanh")
F.silu(x) * y + F.mish(x)
F.softplus(x) + F.softplus(y, 2.0) + F.logsigmoid(x)
F.relu(x * 0.7) + F.leaky_relu(y, 0.2) + F.relu6(x) + F.prelu(x, w[0, :6])
F.elu(x) + F.selu(y) + F.celu(x, 0.5)
F.hardswish(x) + F.hardsigmoid(y) + F.hardtanh(x) + F.softsign(x)
F.glu(x) + F.tanhshrink(y)[..., :4] + F.threshold(y, 0.1, 2.0)[..., 4:]
torch.maximum(x, y) + x.clamp(-0.3, 0.7) + y.clamp_min(0.1) + torch.where(x > y, x, y * 2)
torch.logaddexp(x, y) + torch.hypot(x, y) + torch.xlogy(x, y.exp())
x.sum(1) + y.mean(1) + x.amax(1) + y.min(1).values
x.var(-1) + y.std(-1, correction=0) + torch.var_mean(x, -1)[1]
x.norm(dim=-1) + y.norm(1, -1) + y.norm(3, -1) + x.norm(torch.inf, -1)
F.normalize(x, dim=1) + F.cosine_similarity(x, y, -1)[..., None]
x.cumsum(1) + y.sigmoid().cumprod(-1) + y.sigmoid().prod(1, True)
x.logcumsumexp(-1) + x.cummax(1).values
x.softmax(-1) + (y * 2).log_softmax(1) + x.logsumexp(-1, True)
x.sort(-1).values[..., :3] + y.topk(3).values + x.median(-1, True).values
x @ w + F.linear(y, w, w[0]) + torch.baddbmm(x, x, w.expand(4, 8, 8), beta=0.5, alpha=2)
torch.einsum("bik,bjk->bij", x, y) + (x @ w[0])[..., None] + torch.outer(w[0, :6], w[1, :6])
F.scaled_dot_product_attention(x[None], y[None], y[None], is_causal=True)
F.scaled_dot_product_attention(x[None], y[None, :2], y[None, 2:], enable_gqa=True)
F.layer_norm(x, (8,), w[0], w[1]) + F.rms_norm(y, (8,), w[2], 1e-6)
F.group_norm(x, 2, w[0, :6], w[1, :6]) + F.instance_norm(y)
F.batch_norm(x, None, None, w[0, :6], w[1, :6], True)
F.batch_norm(x, w[2, :6].detach(), w[3, :6].detach().exp(), w[0, :6], w[1, :6])
F.conv1d(x, y[..., :3], w[0, :4], padding=1) + F.conv1d(x, y[:, :3, :3], groups=2, padding=1)
F.conv2d(x[None], y[None, :, :3, :3], stride=2, dilation=(1, 2), padding=2)
F.conv_transpose2d(x[None], y[:, None, :3, :2], stride=2)
F.conv3d(x[None, None], y[None, None, :2, :3, :3])
F.max_pool2d(x, 2) + F.avg_pool2d(y, 2) + F.adaptive_max_pool2d(y, (3, 4))
F.adaptive_avg_pool2d(x, (4, 3)) + F.max_pool1d(y, 3, 2)[:, :4]
F.interpolate(x[None], scale_factor=1.5, mode="bilinear") + F.interpolate(y[None], (9, 12))
F.pad(x, (1, 2), value=0.3) + F.pad(y, (2, 1), "reflect") + F.pad(y, (3, 0), "replicate")
F.fold(F.unfold(x[None], 2), (6, 8), 2)[0] + y.unfold(-1, 1, 1)[..., 0]
torch.cat([x, y * 2], 1).flip(0).roll(2, 1).tril() + torch.stack([x, y], 1).flatten(1, 2)
x.repeat(1, 2, 1) + (y * 3).repeat_interleave(2, 1)
(x * 3).gather(1, y.argsort(1)) + w[y[..., 0].argmax(1)][:, None] + (w * 3).index_select(0, at[:6])
F.embedding(at, w * 3) + F.embedding_bag(at[None], w, mode="mean")
(x * 3).scatter(1, y.argsort(1), y).index_add(2, at, y).scatter_add(1, y.argsort(1) // 2, x)
x.scatter_reduce(1, y.argsort(1) // 2, y, "amax") + x.index_fill(2, at[:2], 0.3)
(x * 3).index_put((at[:4] % 4,), y, accumulate=True).masked_fill(y > 0, 0.1)
(x * 3)[y > 0] + (y * 3).masked_select(y > 0)
F.cross_entropy(x[0], at[:6], label_smoothing=0.1) + F.cross_entropy(y[0], at[:6], w[0].detach().exp())
F.cross_entropy(x, at.expand(4, 8) % 6, reduction="none", ignore_index=1)
F.mse_loss(x, y) + F.l1_loss(x, y) + F.smooth_l1_loss(x, y) + F.huber_loss(x, y)
F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none")
F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="none")
torch.cdist(x.float(), y.float() + 1).to(x.dtype)
torch.view_as_real(torch.view_as_complex(x.float().view(4, 6, 4, 2)) * torch.polar(y[..., :4].float().exp(), y[..., 4:].float())).to(x.dtype)
"""
FORWARD_ONLY = """
(x.float() * 20).round().clamp(-128, 127).to(torch.int8)
(x.float() * 3).floor() + (y.float() * 3) % 2 + torch.div(x.float(), 0.3, rounding_mode="trunc")
(x.float() * 3).to(torch.float8_e4m3fn).float()
(x.float() * 3).argmax(-1) + (y > 0).sum(-1) + torch.bucketize(x[..., 0].float() * 3, at.sort().values)
((x * 3 > 1) & ~(y < 0) | x.isnan()).any(1)
(x.float() * 3).topk(2).indices
F.one_hot(x.argmax(-1), 8) * y + torch.bincount(at, minlength=8) + torch.linspace(0, 1, 8)
torch.nan_to_num(x.masked_fill(y > 1, torch.nan) * 3) + torch.full_like(x, 0.3)
F.interpolate(x[None], scale_factor=2, mode="bicubic")
torch._foreach_mul(torch._foreach_addcmul([x, y], [x, y], [y, x], 0.3), [0.3, 0.7])[1]
torch._scaled_mm(x[0].to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn).T, torch.tensor(0.3), torch.tensor(0.7), out_dtype=x.dtype)
torch.inference_mode()(lambda: F.linear(x, w).softmax(-1).var(0))()
torch.autocast("cpu")(lambda: (x.float() @ w.float()).tanh())().bfloat16()
x.float() / x.float().abs().max().item()
x * torch.ones(8, device="cuda").cuda().to("cuda:0")
"""  # fmt: skip


def function_of(expression):
    at = torch.tensor([3, 1, 4, 1, 5, 7, 2, 6])
    return lambda x, y, w: [eval(expression, globals() | {"x": x, "y": y, "w": w, "at": at})]


def drawn(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    shapes = shapes or ((4, 6, 8), (4, 6, 8), (8, 8))
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def array(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().float().numpy().astype(ml_dtypes.bfloat16)
    return tensor.detach().numpy()


def expected_of(function, tensors, **keys):
    return analysed(function, "torch", [array(each) for each in tensors], **keys)


def assert_discriminates(expected, got):
    assert not expected.bound.estimated
    assert passes(expected, array(got))
    assert not passes(expected, slightly_off(array(got)))


def assert_exact(expected, wide):
    assert np.allclose(expected.value, array(wide), rtol=1e-7, atol=1e-7)


DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@DTYPES
@pytest.mark.parametrize("expression", (DIFFERENTIABLE + FORWARD_ONLY[1:]).strip().splitlines())
def test_values(expression, dtype):
    tensors = drawn(dtype)
    (expected,) = expected_of(function_of(expression), tensors)
    on_cpu = expression.replace(".cuda()", "").replace("cuda:0", "cpu").replace("cuda", "cpu")
    assert_discriminates(expected, *function_of(on_cpu)(*tensors))
    if "float" not in expression:
        assert_exact(expected, *function_of(on_cpu)(*(each.double() for each in tensors)))


@DTYPES
@pytest.mark.parametrize("expression", DIFFERENTIABLE.strip().splitlines())
def test_gradients(expression, dtype):
    function, tensors = function_of(expression), [t.requires_grad_() for t in drawn(dtype)]
    (output,) = function(*tensors)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    gradients = torch.autograd.grad(output, tensors, upstream, allow_unused=True)
    found = expected_of(function, tensors, upstream=[array(upstream)], wanted=(0, 1, 2))
    wide = [each.detach().double().requires_grad_() for each in tensors]
    exact = torch.autograd.grad(*function(*wide), wide, upstream.double(), allow_unused=True)
    for expected, gradient, truth in zip(found, gradients, exact, strict=True):
        if gradient is None:
            assert not expected.value.any()
        else:
            assert_discriminates(expected, gradient)
            if "float" not in expression:
                assert_exact(expected, truth)


@DTYPES
def test_views_and_writes_in_place_keep_their_errors(dtype):
    def function(x, y, w):
        out = torch.empty(4, 6, 8, dtype=x.dtype)
        for row, view in enumerate(out):
            view.T[:4] = (x[row] @ w).T[:4]
            torch.mul(y[row, :, 4:], 0.3, out=view[:, 4:])
        out[1:].mul_(y[1:]).relu_().add_(1)
        return [out]

    tensors = drawn(dtype)
    assert_discriminates(*expected_of(function, tensors), *function(*tensors))


@DTYPES
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "TransformerEncoderLayer"])
def test_modules(kind, dtype):
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(8, 4, *([16] if "Layer" in kind else [2])).to(dtype).eval()

    def function(x):
        output = module(x)
        return [output[0] if isinstance(output, tuple) else output]

    tensors = drawn(dtype)[:1]
    assert_discriminates(*expected_of(function, tensors), *function(*tensors))


def test_a_random_reference_is_refused():
    with pytest.raises(UnusableReference, match=r"random numbers.*eval\(\)"):
        expected_of(function_of("F.dropout(x, 0.5)"), drawn(torch.float32))


@pytest.mark.parametrize(
    ("expression", "label"),
    [
        ("torch.special.i0(x * 0.3) * y", "i0"),
        ("torch.linalg.matrix_exp(w * 0.3) + 1", "linalg_matrix_exp"),
        ("torch.from_numpy(np.tanh((x * y).numpy()))", WHOLE_FUNCTION),
    ],
)
def test_what_has_no_rule_is_estimated_and_named(expression, label):
    function, tensors = function_of(expression), drawn(torch.float32)
    (expected,), got = expected_of(function, tensors), array(*function(*tensors))
    assert expected.bound.estimated == (label,)
    assert passes(expected, got) and not passes(expected, slightly_off(got))


def test_operands_may_be_cut_to_tf32_only_if_declared():
    tensors = drawn(torch.float32, (16, 256), (256, 16))
    a, b = ((each.view(torch.int32) & -(2**13)).view(torch.float32) for each in tensors)
    for operands in (None, "tf32"):
        (expected,) = expected_of(lambda a, b: [(a @ b).tanh()], tensors, operands=operands)
        assert passes(expected, array((a @ b).tanh())) == bool(operands)


def test_a_token_whose_expert_is_in_doubt_is_the_only_one_left_out():
    def mixture(logits, x):
        out, experts = torch.zeros_like(x), (logits * 0.3).argmax(-1)
        for expert in range(3):
            (tokens,) = torch.where(experts == expert)
            out.index_add_(0, tokens, x[tokens] * (expert + 0.1))
        return [out]

    logits, x = drawn(torch.float32, (9, 3), (9, 5))
    logits[4] = torch.tensor([1.0, 1.0, 0.0])
    (expected,) = expected_of(mixture, [logits, x])
    assert np.flatnonzero(expected.bound.unjudged.reshape(9, 5).any(1)).tolist() == [4]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("lowest", ["-torch.inf", "torch.finfo(x.dtype).min"])
def test_masks_of_the_lowest_value_are_judged(dtype, lowest):
    function = function_of(f"(x * 30 + torch.full_like(x, {lowest}).triu(1)).softmax(-1)")
    tensors = drawn(dtype)
    (expected,) = expected_of(function, tensors)
    assert expected.bound.unjudged is False
    assert_discriminates(expected, *function(*tensors))


def test_a_float64_kernel_is_held_to_float64():
    function, tensors = function_of("(x * 90).softmax(-1) @ w"), drawn(torch.float64)
    (expected,) = expected_of(function, tensors)
    x, _, w = tensors
    terms = torch.exp2((x - x.amax(-1, True)) * (90 / np.log(2)))
    assert_discriminates(expected, terms.flip(-1) @ w.flip(0) / terms.sum(-1, True))


def test_an_unsorted_topk_may_come_in_any_order():
    tensors = drawn(torch.float32, (9, 16))
    found = expected_of(lambda x: x.softmax(-1).topk(3, sorted=False), tensors)
    for expected, top in zip(found, tensors[0].softmax(-1).topk(4), strict=True):
        assert passes(expected, array(top[:, [1, 2, 0]]))
        assert not passes(expected, array(top[:, [1, 3, 0]]))


def test_any_of_the_tied_may_be_chosen_but_none_twice():
    scores = torch.tensor([[1.0, 3.0, 3.0, 3.0, 2.0]])
    (expected,) = expected_of(lambda x: [(x * 0.3).topk(2).indices], [scores])
    assert [passes(expected, np.array([pair])) for pair in ([3, 1], [3, 3], [1, 4])] == [1, 0, 0]


@pytest.mark.parametrize("expression", ["x.relu()", "x.abs()", "x.clamp(min=0)", "x.amax(0, True)"])
def test_either_side_of_a_kink_is_right(expression):
    x = torch.tensor([0.0, 0.0, -1.0])
    function = function_of(expression)
    upstream = np.ones(function(x, x, x)[0].shape)
    (expected,) = expected_of(function, [x, x, x], upstream=[upstream], wanted=(0,))
    assert passes(expected, np.float32([1, 0, expected.value[2]]))
    assert "amax" in expression or not passes(expected, np.float32([1, 0, 0.5]))


def test_an_accumulator_may_start_at_the_bias():
    a, b, bias = drawn(torch.float32, (8, 512), (512, 8), (8,))
    a, b = a / 1000, b / 1000
    (expected,) = expected_of(lambda a, b, bias: [a @ b + bias], [a, b, bias])
    total = bias.expand(8, 8)
    for column, row in zip(a.T, b, strict=True):
        total = total + torch.outer(column, row)
    assert passes(expected, array(total)) and not passes(expected, array(bias.expand(8, 8)))


def test_a_deep_network_is_still_judged():
    def network(x, *weights):
        for weight in weights:
            x = F.batch_norm(x @ weight, None, None, training=True).relu()
        return [x]

    tensors = drawn(torch.float32, (64, 32), *[(32, 32)] * 16)
    (expected,), got = expected_of(network, tensors), array(*network(*tensors))
    assert passes(expected, got) and not passes(expected, got * np.float32(1.01))
