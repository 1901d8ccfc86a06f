"""Seeded random tensor programs: views, mutation, reductions, products and reuse of old values."""

import random

import torch
from torch.nn import functional

SHAPE = (6, 14, 32)


def _dim(rng, x):
    return rng.randrange(x.dim())


def _like(rng, values, x):
    """An earlier value that broadcasts to `x`."""

    def fits(other):
        pairs = zip(reversed(other.shape), reversed(x.shape), strict=False)
        return other.dim() <= x.dim() and all(a in (1, b) for a, b in pairs)

    return rng.choice([item for item in values if fits(item)])


def _weight(weights, rows, columns):
    return weights[:rows, :columns] / columns**0.5


def _slice(rng, x):
    dim = _dim(rng, x)
    start = rng.randrange(x.size(dim))
    return x.narrow(dim, start, rng.randint(1, x.size(dim) - start))


def _unflatten(rng, x):
    dim = _dim(rng, x)
    factor = rng.choice([size for size in range(1, 9) if x.size(dim) % size == 0])
    return (
        x.unflatten(dim, (factor, -1)) if x.dim() < 4 else x.flatten(dim - 1, dim) if dim else x.flatten(0, 1)
    )


def _attention(rng, x, values):
    heads = x.reshape(-1, 1, *x.shape[-2:]) if x.dim() != 4 else x
    return functional.scaled_dot_product_attention(
        heads, heads.sin(), heads.cos(), is_causal=rng.random() < 0.5
    )


def _convolve(rng, x, weights):
    size = rng.choice([1, 3, 5])
    kernel = weights[: 4 * size, : x.size(1)].reshape(4, size, -1).transpose(1, 2) / (size * x.size(1)) ** 0.5
    return functional.conv1d(x.flatten(2), kernel, stride=rng.choice([1, 2]), padding=size // 2)


PURE = [
    lambda rng, x, values, w: rng.choice([torch.tanh, torch.sin, torch.sigmoid, functional.gelu])(x),
    lambda rng, x, values, w: x + _like(rng, values, x),
    lambda rng, x, values, w: _like(rng, values, x).tanh() * x,
    lambda rng, x, values, w: x - x.select(dim := _dim(rng, x), 0).unsqueeze(dim),
    lambda rng, x, values, w: x - x.mean(_dim(rng, x), keepdim=True),
    lambda rng, x, values, w: x.transpose(_dim(rng, x), _dim(rng, x)),
    lambda rng, x, values, w: _slice(rng, x),
    lambda rng, x, values, w: _unflatten(rng, x),
    lambda rng, x, values, w: x.contiguous(),
    lambda rng, x, values, w: x.flip(_dim(rng, x)),
    lambda rng, x, values, w: x.softmax(_dim(rng, x)),
    lambda rng, x, values, w: x.cumsum(_dim(rng, x)).mul(0.1).sin(),
    lambda rng, x, values, w: rng.choice([x.mean, x.logsumexp])(_dim(rng, x), keepdim=x.dim() < 3),
    lambda rng, x, values, w: torch.cat([x, x.cos()], _dim(rng, x)),
    lambda rng, x, values, w: x.chunk(2, _dim(rng, x))[-1],
    lambda rng, x, values, w: functional.linear(x, _weight(w, rng.choice([16, 96]), x.size(-1))),
    lambda rng, x, values, w: functional.linear(x, _weight(w, 32, x.size(-1)), w[0, :32]),
    lambda rng, x, values, w: (x @ x.transpose(-1, -2) / x.size(-1)).tanh(),
    lambda rng, x, values, w: functional.layer_norm(x, x.shape[-1:], eps=0.1),
    lambda rng, x, values, w: x.tril(rng.randint(-2, 2)),
    lambda rng, x, values, w: functional.pad(x, (1, 2)),
    lambda rng, x, values, w: x.unsqueeze(0).expand(2, *x.shape) if x.dim() < 4 else x,
    lambda rng, x, values, w: _attention(rng, x, values),
    lambda rng, x, values, w: _convolve(rng, x, w) if x.dim() > 2 else x,
    lambda rng, x, values, w: functional.dropout(x.contiguous(), 0.25),
]
CHANGING = [
    lambda rng, x, values, w: x.mul_(0.5),
    lambda rng, x, values, w: x.add_(_like(rng, values, x).sin()),
    lambda rng, x, values, w: _slice(rng, x).tanh_(),
    lambda rng, x, values, w: _slice(rng, x).zero_(),
    lambda rng, x, values, w: x.copy_(_like(rng, values, x).cos()),
]


def program(seed, length=18, changes=0.2):
    """A function of two tensors of `SHAPE` and a 256 x 256 weight, which returns some of its values."""

    def run(first, second, weights):
        rng, values = random.Random(seed), [first, second]
        for _ in range(length):
            x = values[-1] if rng.random() < 0.6 else rng.choice(values)
            may_change = rng.random() < changes and 0 not in x.stride()
            if x.numel() > 40_000 or max(x.shape) > 256:
                values.append(x[tuple(slice(0, 12) for _ in x.shape)])
            else:
                values.append(rng.choice(CHANGING if may_change else PURE)(rng, x, values, weights))
        chosen = [values[-1], *rng.sample(values, 2)]
        return [item if rng.random() < 0.4 else item.sin().mean(-1) for item in chosen]

    return run


def arguments(dtype=torch.float64):
    return (
        torch.randn(SHAPE, dtype=dtype),
        torch.randn(SHAPE, dtype=dtype),
        torch.randn(256, 256, dtype=dtype),
    )
