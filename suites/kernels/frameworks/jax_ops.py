"""JAX's own functions, where their parameters differ from those of the op."""

import jax
import jax.numpy as jnp


def normal_diag_sample(mean, scale, eps):
    return mean + scale * eps


def poisson(rate, key):
    return jax.random.poisson(key, jax.lax.stop_gradient(rate)).astype(rate.dtype)


def cvm(x, cvm, offsets, use_cvm):
    if not use_cvm:
        return x[:, 2:]
    show, click = jnp.log1p(x[:, :1]), jnp.log1p(x[:, 1:2])
    return jnp.concatenate([show, click - show, x[:, 2:]], axis=1)


def cvm_grad(x, cvm, offsets, dy, use_cvm):
    sequence = jnp.searchsorted(offsets, jnp.arange(len(x)), side="right") - 1
    return jnp.concatenate([cvm[sequence], dy[:, 2:] if use_cvm else dy], axis=1)


def swiglu(a, b):
    return jax.nn.silu(a) * b


def attention(q, k, v, causal):
    """JAX has the heads on axis 2. On a GPU its products are tf32 by default."""
    turned = (tensor.swapaxes(1, 2) for tensor in (q, k, v))
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(*turned, is_causal=causal).swapaxes(1, 2)


def layer_norm(x, weight, bias, eps, algorithm):
    return jax.nn.standardize(x, epsilon=eps, algorithm=algorithm) * weight + bias
