"""FiBiNET's bilinear interaction of every pair of fields.

In a pair (i, j), i is the "left" field: the one that is multiplied by a matrix. One fused kernel
does each pass, except that wide fields take the routes in bilinear_wide.py. bilinear_linear and
bilinear_dot reuse the records and helpers here.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime import checks, tracing
from ...runtime.layout import packed
from ...runtime.op import Op
from ...runtime.records import Allocator, Backend, Pass, Record, kernel
from .. import sums
from ..common import compute_type, without_autocast
from ..sums import AddUp
from . import bilinear_wide


class Bilinear(NamedTuple):
    """What the kernels take. They make the pairs (i, j) with i < j and i < `left`."""

    x: Tensor
    weight: Tensor  # [matrices, D, D] for every kind
    kind: str
    left: int


@kernel("cpu", "gpu")
class BilinearForward(NamedTuple):
    call: Bilinear
    out: Tensor
    state: Tensor | None = None  # only on a CPU


@kernel("cpu")
class BilinearBackward(NamedTuple):
    call: Bilinear
    grad: Tensor
    dx: Tensor | None
    dweight: Tensor | None
    state: Tensor | None = None


@kernel("gpu")
class BilinearBackwardInParts(NamedTuple):
    """Each part of the batch leaves a float32 row of `partials`, with a matrix for each pair, or
    for each left field if pairs share matrices. With `adds`, it adds to what the row holds."""

    call: Bilinear
    grad: Tensor
    dx: Tensor | None
    projected: Tensor | None  # float32 scratch for each x_i W, if pairs share it and dx is needed
    partials: Tensor | None
    adds: bool
    adds_dx: bool  # add to dx and do not overwrite it; dx may be float32, with any first stride


def pair_indices(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each pair's left and right field."""
    # The legacy ONNX exporter refuses triu_indices, and torch 2.11's export would fix the count.
    if tracing.mode() not in ("jit", "export"):
        left, right = torch.triu_indices(count, count, 1, device=device).unbind()
        return left, right
    cells = torch.arange(count * count, device=device)
    upper = torch.where(cells // count < cells % count, cells, count * count)
    pairs = upper.sort().values[: count * (count - 1) // 2]
    return pairs // count, pairs % count


def _with_own_matrices(x: Tensor, weight: Tensor) -> Tensor:
    """The formula for the kind "interaction", `[B, P, D]`.

    Each field meets all of its pairs' matrices in one product, so nothing is gathered.
    """
    batch, count, width = x.shape
    sizes = [later * width for later in range(count - 1, 0, -1)] or [0]
    side_by_side, flat = weight.transpose(0, 1).flatten(1).split(sizes, 1), x.flatten(1)
    pairs = [
        (left @ matrices) * flat[:, (i + 1) * width :]
        for i, (left, matrices) in enumerate(zip(x.unbind(1), side_by_side, strict=False))
    ]
    return torch.cat(pairs, 1).view(batch, weight.shape[0], width)


def project(x: Tensor, weight: Tensor, kind: str) -> Tensor:
    """x_i W for each left field, `[B, F-1, D]`, for the kinds "all" and "each"."""
    if kind == "each":
        return torch.einsum("bfd,fde->bfe", x[:, :-1], weight[: x.shape[1] - 1])
    return x[:, :-1] @ weight


def pairs_formula(x: Tensor, weight: Tensor, kind: str) -> tuple[Tensor]:
    dtype = compute_type(x, weight)
    fields, weight = x.to(dtype), weight.to(dtype)
    with without_autocast(x):
        if kind == "interaction":
            pairs = _with_own_matrices(fields, weight)
        else:
            i, j = pair_indices(x.shape[1], x.device)
            pairs = project(fields, weight, kind).index_select(1, i) * fields.index_select(1, j)
    return (pairs.to(x.dtype),)


KINDS = ("all", "each", "interaction")
# Past these widths BLAS's float32 products take over. Only Triton's kernels have tensor
# cores, and with those half precision stays fused at any width.
WIDEST_FUSED = {"triton": 64, "cuda": 32}


class BilinearInteraction(NamedTuple):
    x: Tensor
    weight: Tensor
    kind: str


def launch_on_cpu(backend: Backend, p: BilinearForward | BilinearBackward) -> None:
    c = p.call
    if backend.name != "cpu:portable" or not bilinear_wide.beats_portable(c.x, c.kind):
        backend.launch(p)
    elif isinstance(p, BilinearForward):
        bilinear_wide.forward_on_cpu(p)
    else:
        bilinear_wide.backward_on_cpu(backend, p)


def count_pairs(fields: int) -> int:
    return fields * (fields - 1) // 2


def first_pair(fields: int, i: int) -> int:
    """The number of the pair (i, i + 1). Of 4 fields, (0, 1) is 0, (1, 2) is 3 and (2, 3) is 5."""
    return count_pairs(fields) - count_pairs(fields - i)


def pair_number(fields: int, a: int, b: int) -> int:
    """The number of the pair of fields a and b, which may come in either order."""
    return first_pair(fields, min(a, b)) + abs(a - b) - 1


def matrix_number(kind: str, fields: int, a: int, b: int) -> int:
    """Which matrix the pair of fields a and b uses, of a weight that is `[matrices, D, D]`."""
    return {"all": 0, "each": min(a, b), "interaction": pair_number(fields, a, b)}[kind]


class Lefts(NamedTuple):
    """The pairs of a run of left fields. A tile has these for a part of the batch."""

    fields: slice
    matrices: slice  # the pairs, or the left fields where their pairs share a matrix
    columns: slice  # of the flattened pairs, `[B, P * D]`

    def weights(self, t: Tensor, kind: str) -> Tensor:
        """The part of a weight `[matrices, D, D]`, or of its gradient, that these pairs use."""
        return t if kind == "all" else t[self.matrices]

    def of(self, c: Bilinear, rows: slice) -> Bilinear:
        """The call that makes only these pairs, for some rows of the batch."""
        x, left = c.x[rows, self.fields.start :], self.fields.stop - self.fields.start
        return Bilinear(x=x, weight=self.weights(c.weight, c.kind), kind=c.kind, left=left)


def lefts(c: Bilinear, first: int, last: int) -> Lefts:
    """The pairs whose left fields are from `first` up to, but not including, `last`."""
    _, fields, width = c.x.shape
    start, stop = first_pair(fields, first), first_pair(fields, last)
    matrices = slice(start, stop) if c.kind == "interaction" else slice(first, last)
    return Lefts(slice(first, last), matrices, slice(start * width, stop * width))


def projections(x: Tensor, kind: str, left: int, empty: Allocator) -> Tensor | None:
    """A CPU's state: room to keep each x_i W, or None if recomputing it in backward is faster."""
    batch, fields, width = x.shape
    count = first_pair(fields, left) if kind == "interaction" else left
    if width < 64 or (kind == "interaction" and count < 4):  # threads then share out the pairs
        return None
    return empty(x, (count, batch, (width + 15) // 16 * 16), torch.float32)


def weight_shape(kind: str, fields: int, width: int) -> tuple[int, ...]:
    checks.option("kind", kind, KINDS)
    if kind == "all":
        return width, width
    return fields - 1 if kind == "each" else count_pairs(fields), width, width


def check_pairs(x: Tensor, weight: Tensor, kind: str) -> None:
    checks.fields("x", x)
    checks.tensor("weight", weight, checks.FLOATS, x)
    _, fields, width = x.shape
    expected = weight_shape(kind, fields, width)
    if weight.shape != expected and not (kind == "each" and weight.shape == (fields, width, width)):
        letters = {"all": "[D, D]", "each": "[F, D, D] or [F-1, D, D]", "interaction": "[P, D, D]"}
        raise checks.wrong_shape(
            "weight", weight, f"{letters[kind]} = {list(expected)} for {kind!r}"
        )


def all_pairs(backend: Backend, x: Tensor, weight: Tensor, kind: str) -> Bilinear:
    matrices = packed(backend, weight.unsqueeze(0)) if kind == "all" else weight
    return Bilinear(x=x, weight=matrices, kind=kind, left=x.shape[1] - 1)


def used_matrices(backend: Backend, c: Bilinear, dweight: Tensor | None) -> Tensor | None:
    """The part of dweight that kernels write. A spare last matrix is zeroed."""
    if dweight is None or c.kind == "interaction":
        return dweight
    if c.kind == "all":
        return dweight.unsqueeze(0)
    if len(dweight) > c.left:
        backend.call(Tensor.zero_, dweight[c.left :])
    return dweight[: c.left]


class GpuGradients:
    """A GPU's fused backward, tile by tile. No tile has more samples or pairs than `largest`."""

    def __init__(
        self, backend: Backend, largest: Bilinear, needs_dx: bool, dweight: Tensor | None
    ) -> None:
        x, _, kind, left = largest
        self._backend, self._dweight = backend, dweight
        self._projected, self._partials = None, None
        if needs_dx and kind != "interaction":
            self._projected = backend.empty(x[:, :left], dtype=torch.float32)
        if dweight is not None:
            size = dweight.numel() * (left if kind == "all" else 1)
            parts = sums.count_blocks(len(x), 128 if kind == "interaction" else 32, size)
            self._partials = backend.empty(dweight, (parts, size), torch.float32)

    def add(
        self, c: Bilinear, grad: Tensor, dx: Tensor | None, matrices: slice, adds: bool
    ) -> None:
        """Launches one tile's backward.

        `matrices` is the tile's pairs, or its left fields where their pairs share a matrix. `adds`
        is True if an earlier tile had the same matrices. A tile from matrix 0 overwrites dx.
        """
        (batch, _, width), projected, partials = c.x.shape, self._projected, self._partials
        if projected is not None:
            projected = projected.view(-1)[: batch * c.left * width].view(batch, c.left, width)
        if partials is not None:
            partials = partials.view(len(partials), -1, width * width)[:, matrices].flatten(1)
        self._backend.launch(
            BilinearBackwardInParts(
                call=c,
                grad=grad,
                dx=dx,
                projected=projected,
                partials=partials,
                adds=adds,
                adds_dx=matrices.start > 0,
            )
        )

    def finish(self) -> None:
        """Writes dweight."""
        if self._dweight is not None and self._partials is not None:
            partials = self._partials.view(-1, self._dweight.numel())
            self._backend.launch(AddUp(partials=partials, first=self._dweight))


def _is_wide(backend: Backend, x: Tensor) -> bool:
    in_half = backend.name == "triton" and x.dtype != torch.float32
    return backend.on_gpu and not in_half and x.shape[2] > WIDEST_FUSED[backend.name]


class _Op(Op[BilinearInteraction]):
    outputs = "out", "state"

    def check(self, c: BilinearInteraction) -> None:
        check_pairs(c.x, c.weight, c.kind)

    def formula(self, c: BilinearInteraction) -> tuple[Tensor]:
        return pairs_formula(c.x, c.weight, c.kind)

    def allocate(self, c: BilinearInteraction, empty: Allocator, training: bool) -> Record:
        batch, fields, width = c.x.shape
        state = projections(c.x, c.kind, fields - 1, empty) if training and c.x.is_cpu else None
        out = empty(c.x, (batch, count_pairs(fields), width))
        return self.Forward(call=c, out=out, state=state)

    def forward(self, backend: Backend, p: Pass[BilinearInteraction]) -> None:
        c = all_pairs(backend, p.call.x, p.call.weight, p.call.kind)
        if _is_wide(backend, c.x):
            return bilinear_wide.forward_on_gpu(backend, c, p.out)
        if backend.on_gpu:
            return backend.launch(BilinearForward(call=c, out=p.out))
        launch_on_cpu(backend, BilinearForward(call=c, out=p.out, state=p.state))

    def backward(self, backend: Backend, p: Pass[BilinearInteraction]) -> None:
        c = all_pairs(backend, p.call.x, p.call.weight, p.call.kind)
        dweight = used_matrices(backend, c, p.dweight)
        record = BilinearBackward(call=c, grad=p.grad, dx=p.dx, dweight=dweight, state=p.state)
        if not backend.on_gpu:
            return launch_on_cpu(backend, record)
        if _is_wide(backend, c.x):
            return bilinear_wide.backward_on_gpu(backend, record)
        gradients = GpuGradients(backend, c, p.dx is not None, dweight)
        gradients.add(c, p.grad, p.dx, slice(0, None), adds=False)
        gradients.finish()


op = _Op("bilinear_interaction", BilinearInteraction)


@tracing.leaf
def bilinear_interaction(x: Tensor, weight: Tensor, *, kind: str = "interaction") -> Tensor:
    """Crosses every pair of fields through a matrix. This is FiBiNET's bilinear interaction.

        result[:, p] = (x[:, i] @ W) * x[:, j]

    Here (i, j) is the p-th of the P = F * (F - 1) / 2 pairs with i < j, in the order (0, 1),
    (0, 2), ..., (1, 2), ... If a Linear reads the result next, `bilinear_linear` does both steps in
    less memory.

    Args:
        x: The field embeddings, `[B, F, D]`.
        weight: The matrices W. Its shape depends on `kind`.
        kind: Which pairs share a matrix.

            - "all": every pair. `weight` is `[D, D]`.
            - "each": the pairs with the same i, which use `weight[i]`. It is `[F - 1, D, D]`, or
              `[F, D, D]` with the last matrix unused.
            - "interaction": none, so pair p uses `weight[p]`. It is `[P, D, D]`.

    Returns:
        One vector for each pair, `[B, P, D]`.

    Raises:
        ValueError: If `kind` is unknown, or the shape of `weight` does not fit it.

    Example:
        >>> x, weight = torch.randn(32, 5, 16), torch.randn(10, 16, 16)  # 5 fields make 10 pairs
        >>> pairs = gatekern.bilinear_interaction(x, weight)
        >>> pairs.shape
        torch.Size([32, 10, 16])
        >>> torch.allclose(pairs[:, 0], (x[:, 0] @ weight[0]) * x[:, 1], atol=1e-4)
        True
    """
    return op.run(BilinearInteraction(x=x, weight=weight, kind=kind))[0]
