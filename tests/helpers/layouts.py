"""The same values at other strides."""

import math


def amid_poison(t, strides, offset):
    """t's values at these strides, in a buffer that holds NaN (or a bad index) elsewhere."""
    size = offset + 1 + sum(max(n - 1, 0) * s for n, s in zip(t.shape, strides, strict=True))
    buffer = t.new_full((size,), math.nan if t.is_floating_point() else -7)
    return buffer.as_strided(t.shape, strides, offset).copy_(t)


def sliced(t):
    """A misaligned slice of a wider tensor, such as torch.cat's backward hands out."""
    strides = [t[:1].numel() + 3, *t.stride()[1:]] if t.dim() else []
    return amid_poison(t, strides, 1)


def scattered(t):
    """Transposed, and with a gap after every element."""
    return amid_poison(
        t, [2 * math.prod(max(n, 1) for n in t.shape[:i]) for i in range(t.dim())], 0
    )


def broadcast(t):
    """Stride 0 everywhere, as from .sum().backward()."""
    return t.new_full((), 0.75).expand(t.shape)


def unchanged(t):
    return t


def first_repeated(t):
    return t[:1].expand(t.shape) if t.dim() else t
