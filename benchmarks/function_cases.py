"""The functions that benchmarks.functions measures. With `bug=True` each has one planted fault."""

import math

import torch
import torch.nn.functional as F

CASES = {}


def case(*inputs):
    """Each input is a shape for randn, (shape, scale), or a function of a generator."""

    def register(fn):
        CASES[fn.__name__] = fn, inputs
        return fn

    return register


def draw(name, dtype, seed):
    generator = torch.Generator().manual_seed(seed)

    def one(spec):
        if callable(spec):
            return spec(generator)
        shape, scale = spec if isinstance(spec[0], tuple) else (spec, 1)
        return torch.randn(shape, generator=generator) * scale

    tensors = map(one, CASES[name][1])
    return [x.to(dtype) if x.is_floating_point() else x for x in tensors]


def weight(*shape):
    return shape, math.prod(shape[1:]) ** -0.5


def labels(count, classes):
    return lambda generator: torch.randint(classes, (count,), generator=generator)


def positive(*shape):
    return lambda generator: torch.rand(shape, generator=generator) + 0.1


def short(x, bug):
    """The fault of a loop that stops one early."""
    return F.pad(x[..., :-1], (0, 1)) if bug else x


X, ROW, HEADS = (64, 256), (256,), (1, 4, 96, 32)


@case(X, weight(128, 256), (128,))
def linear(x, w, b, bug=False):
    return F.linear(short(x, bug), w, b)


@case(X, weight(256, 256), weight(128, 256))
def mlp_gelu(x, up, down, bug=False):
    hidden = x @ up.T
    return (hidden * torch.sigmoid(1.702 * hidden) if bug else F.gelu(hidden)) @ down.T


@case(X, weight(256, 256), ROW, weight(128, 256))
def mlp_relu(x, up, b, down, bug=False):
    return F.leaky_relu(F.linear(x, up, b)) @ down.T if bug else F.linear(x, up, b).relu() @ down.T


@case(X, weight(192, 256), weight(192, 256), weight(128, 192))
def mlp_swiglu(x, gate, up, down, bug=False):
    return short(F.silu(x @ gate.T) * (x @ up.T), bug) @ down.T


@case(X, X)
def silu_and_mul(x, y, bug=False):
    return (F.hardswish(x) if bug else F.silu(x)) * y


@case(X, ROW)
def bias_gelu(x, b, bug=False):
    return F.gelu(x + b, approximate="tanh" if bug else "none")


@case(X, ROW, ROW)
def layer_norm(x, w, b, bug=False):
    return F.layer_norm(x, ROW, w, b, eps=1e-2 if bug else 1e-5)


@case(X, ROW)
def rms_norm(x, w, bug=False):
    return x * torch.rsqrt(short(x, bug).pow(2).mean(-1, keepdim=True) + 1e-6) * w


@case(X, X, ROW)
def add_rms_norm(x, residual, w, bug=False):
    total = x + residual
    wide = total.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(-1, keepdim=True) if bug else wide
    return (centred * wide.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype) * w, total


@case((8, 32, 64), (32,), (32,))
def group_norm(x, w, b, bug=False):
    return F.group_norm(x, 2 if bug else 4, w, b)


@case((8, 32, 64), (32,), (32,))
def batch_norm(x, w, b, bug=False):
    y = F.batch_norm(x, None, None, w, b, training=True)
    return y + w[:, None] * x.mean((0, 2), keepdim=True) if bug else y


@case(X)
def l2_normalize(x, bug=False):
    return x / short(x, bug).norm(dim=-1, keepdim=True)


@case((X, 2))
def softmax(x, bug=False):
    return x.exp() / short(x.exp(), bug).sum(-1, keepdim=True) if bug else x.softmax(-1)


@case((X, 2))
def log_softmax(x, bug=False):
    return x - x[:, :-1].logsumexp(-1, keepdim=True) if bug else x.log_softmax(-1)


@case(((256, 64), 2))
def logsumexp(x, bug=False):
    return (x[:, :-1] if bug else x).logsumexp(-1)


@case(HEADS, HEADS, HEADS)
def attention(q, k, v, bug=False):
    return (q @ k.mT / math.sqrt(q.shape[-1] + bug)).softmax(-1) @ v


@case(HEADS, HEADS, HEADS)
def causal_attention(q, k, v, bug=False):
    future = torch.ones(96, 96, dtype=torch.bool).triu(1 + bug)
    return (q @ k.mT * 32**-0.5).masked_fill(future, -math.inf).softmax(-1) @ v


@case(HEADS, HEADS, HEADS)
def flash_attention(q, k, v, bug=False):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=(32 + bug) ** -0.5)


@case(HEADS, (96, 16))
def rotary(x, angle, bug=False):
    cos, sin = (angle * (1.01 if bug else 1)).cos(), angle.sin()
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


@case(((128, 200), 2), labels(128, 200))
def cross_entropy(x, target, bug=False):
    return F.cross_entropy(x, target, reduction="none", label_smoothing=0.01 * bug)


@case(X, X)
def mse_loss(x, y, bug=False):
    return F.mse_loss(short(x, bug), short(y, bug))


@case(X, X)
def kl_divergence(x, y, bug=False):
    terms = y.softmax(-1) * (y.log_softmax(-1) - x.log_softmax(-1))
    return short(terms, bug).sum(-1)


@case(X, lambda generator: torch.rand(X, generator=generator))
def binary_cross_entropy(x, target, bug=False):
    target = target * 0.98 + 0.01 if bug else target
    return F.binary_cross_entropy_with_logits(x, target, reduction="none")


@case((X, 0.05), X, X, positive(*X))
def adam_step(p, grad, m, v, bug=False):
    m, v = 0.9 * m + 0.1 * grad, 0.99 * v + 0.01 * grad * grad
    correction = 1 - 0.9 ** (21 if bug else 20)
    return p - 0.01 / correction * m / (v.sqrt() + 1e-6), m, v


@case((2, 16, 16, 16), weight(16, 16, 3, 3), (16,))
def conv_silu(x, w, b, bug=False):
    return F.silu(F.conv2d(short(x, bug), w, b, padding=1))


@case((32, 64), (32, 64), (32, 64), weight(256, 128))
def lstm_cell(x, h, c, w, bug=False):
    i, f, g, o = (torch.cat([x, h], -1) @ w.T).chunk(4, -1)
    c = (f + 0.05 * bug).sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


@case((50, 64), labels(400, 50))
def embedding_mean(table, index, bug=False):
    rows = F.embedding(index, table).view(50, 8, 64)
    return (rows[:, :-1] if bug else rows).mean(1)


@case((2, 48, 64), weight(192, 64), weight(64, 64), weight(128, 64), weight(64, 128))
def transformer_block(x, qkv, out, up, down, bug=False):
    q, k, v = (F.layer_norm(x, (64,)) @ qkv.T).view(2, 48, 3, 4, 16).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=(16 + bug) ** -0.5)
    x = x + mixed.transpose(1, 2).reshape(x.shape) @ out.T
    return x + F.gelu(F.layer_norm(x, (64,)) @ up.T) @ down.T


_FITTED = set(CASES)


@case((7, 1000), weight(300, 1000), weight(300, 1000))
def geglu(x, gate, up, bug=False):
    return F.gelu(short(x, bug) @ gate.T, approximate="tanh") * (x @ up.T)


@case((40, 48), (40, 48))
def contrastive_loss(x, y, bug=False):
    scores = F.normalize(x, dim=-1) @ F.normalize(y, dim=-1).T / (0.075 if bug else 0.07)
    return scores.logsumexp(0) - scores.diagonal()


@case(((3, 5000), 12))
def soft_capped_softmax(x, bug=False):
    return (torch.tanh(x / 6) * (5.8 if bug else 6)).softmax(-1)


@case((3, 24, 130), weight(24, 1, 5))
def depthwise_conv_mish(x, w, bug=False):
    y = F.conv1d(short(x, bug), w, padding=2, groups=24)
    return F.mish(y).mean(-1)


@case((2, 150, 12), (2, 150, 12), (2, 150, 20))
def linear_attention(q, k, v, bug=False):
    q, k = F.softplus(q), F.softplus(k)
    return q @ (short(k.mT, bug) @ v) / (q @ k.sum(1)[..., None])


@case((33, 9, 17), (17,), (17,))
def modulated_norm(x, scale, shift, bug=False):
    variance, mean = torch.var_mean(x, -1, correction=int(bug), keepdim=True)
    return (x - mean) / (variance + 1e-5).sqrt() * (1 + scale) + shift


# No allowance was fitted to these functions, nor to their sizes.
HELD_OUT = set(CASES) - _FITTED
