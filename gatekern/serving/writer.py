"""Writes a ranker's formula as a program for the native engine, and packs its weights.

A value is a `Slot`, which belongs either to the request or to each item. Each method here adds
steps and returns the slot of their result. A result belongs to the request if all of its inputs do,
and is then computed once. So `linear` on a list of fields multiplies the request's fields once,
and only the items' fields for each item.
"""

import mmap
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..fields.places import VALUE_AT_PADDING, Place, names_of
from ..models.embedding import FieldEmbedding, ReadyEmbeddings
from ..nn._edits import is_plain
from ..nn.mlp import MLP, WITHOUT_WEIGHTS, BatchNorm
from . import engine
from .engine import ABSENT, Column, Engine, Slot

PADDING, PANEL = 16, 64  # as in csrc/cpu/panels.h
TILE = 96  # items that go through the layers together, and whose rows stay in the cache
NARROWEST_TABLE = 128  # for a narrower layer, a field's product costs little more than a lookup
WIDENING = 3  # a layer widens if it has this many times more units than the items give it inputs
HUGE_PAGE = 2 << 20
Module = TypeVar("Module", bound=nn.Module)


class Unsupported(Exception):
    """The model has an edit that no step computes, so its ranker runs in plain ops."""


def stock(module: Any, *kinds: type[Module]) -> Module:
    """The module, if it is one of `kinds`, has no edit and is in eval mode."""
    if not is_plain(module, *kinds) or module.training:
        raise Unsupported
    return module


def padded(t: Tensor) -> Tensor:
    return F.pad(t, (0, -t.shape[-1] % PADDING))


def in_panels(matrix: Tensor) -> Tensor:
    """`[..., depth, width]` as `[..., n]`, in the order that the engine's products read."""
    panels = padded(matrix).split(PANEL, -1)
    return torch.cat([panel.flatten(-2) for panel in panels], -1)


def _on_huge_pages(steps: Sequence[Any]) -> list[Any]:
    """The steps, with their weights in one block. Reading it then misses the TLB far less often."""
    size = sum(step.weight.nbytes for step in steps if "weight" in step._fields)
    if size < HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return list(steps)
    memory = mmap.mmap(-1, size + -size % HUGE_PAGE + HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel may have none
        memory.madvise(mmap.MADV_HUGEPAGE)
    free, moved = torch.frombuffer(memory, dtype=torch.float32), []
    free = free[-free.data_ptr() % HUGE_PAGE // free.itemsize :]
    for step in steps:
        if "weight" in step._fields:
            own, free = free[: len(step.weight)], free[len(step.weight) :]
            step = step._replace(weight=own.copy_(step.weight))
        moved.append(step)
    return moved


class Table(NamedTuple):
    """Row r of a layout is `weight[s] * scale[s]`, where `s = row_of[r]`."""

    weight: Tensor
    row_of: Tensor | None = None
    scale: Tensor | None = None

    def of(self, p: Place) -> "Table":
        """One field's part, which its own ids index."""
        own = slice(p.start, p.start + p.rows)
        if len(self.weight if self.row_of is None else self.row_of) < own.stop:
            raise Unsupported
        if self.row_of is not None:
            return self._replace(row_of=self.row_of[own])
        return Table(self.weight[own], None, None if self.scale is None else self.scale[own])

    def rows(self, width: int) -> Tensor:
        index = slice(None) if self.row_of is None else self.row_of.long()
        weight = self.weight.view(torch.int8) if self.weight.dtype == torch.int32 else self.weight
        rows = weight[index, :width].float()
        return rows if self.scale is None else rows * self.scale[index, None]


def _layers_of(modules: Iterable[Any]) -> Iterator[Any]:
    for module in modules:
        if isinstance(module, nn.Sequential):
            yield from _layers_of(stock(module, nn.Sequential, MLP))
        elif isinstance(module, nn.Dropout | nn.Identity):
            stock(module, nn.Dropout, nn.Identity)
        else:
            yield module


def scale_and_shift(module: Any) -> tuple[Tensor, Tensor]:
    """A BatchNorm in eval mode is `x * scale + shift`."""
    norm: Any = stock(module, BatchNorm, nn.BatchNorm1d)
    if norm.running_var is None or norm.weight is None or norm.bias is None:
        raise Unsupported
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


def _take_linear(layers: list[Any]) -> tuple[Tensor, Tensor]:
    """Takes a Linear off the list, and any BatchNorm after it. Returns one weight and bias."""
    linear = stock(layers.pop(0) if layers else None, nn.Linear)
    weight: Tensor = linear.weight
    bias = weight.new_zeros(len(weight)) if linear.bias is None else linear.bias
    if layers and getattr(layers[0], "num_features", None) == len(weight):
        scale, shift = scale_and_shift(layers.pop(0))
        return weight * scale[:, None], bias * scale + shift
    return weight, bias


def joined(slots: Sequence[Slot]) -> Slot:
    """One slot for several that lie side by side, in any order."""
    return min(slots)._replace(width=sum(slot.width for slot in slots))


class SmallField(NamedTuple):
    """A field with so few ids that what follows from each of them may be precomputed."""

    id: Slot
    vectors: Tensor  # [ids, D]


class _Part(NamedTuple):
    """Some inputs of a Linear, and their rows of its transposed weight."""

    slot: Slot
    rows: Tensor


def _runs(parts: Sequence[_Part]) -> list[_Part]:
    """The sorted parts, with neighbours joined."""
    runs: list[list[_Part]] = []
    for part in parts:
        if not runs or runs[-1][-1].slot.offset + runs[-1][-1].slot.width != part.slot.offset:
            runs.append([])
        runs[-1].append(part)
    return [_Part(joined([p.slot for p in run]), torch.cat([p.rows for p in run])) for run in runs]


class Writer:
    """Collects one program's steps. `request` has the names or indices of the request's fields."""

    def __init__(self, request: Collection[Any]) -> None:
        self.request, self.tile = request, TILE
        self.steps: list[Any] = []
        self._widths = [0, 0]  # of the request's row and of an item's
        self._constants: list[tuple[Slot, Tensor]] = []
        self._columns: dict[Column, int] = {}
        self.small: dict[Slot, SmallField] = {}
        # For each widening layer: its result, the request's share of that, and the items' inputs.
        self._widened: list[tuple[Slot, Slot, _Part]] = []
        self.numbers: dict[Any, Slot] = {}  # the inputs of the fields that have no ids

    def slot(self, width: int, per_item: bool) -> Slot:
        offset = self._widths[per_item]
        self._widths[per_item] += width + -width % PADDING
        return Slot(offset, width, per_item)

    def side_by_side(self, width: int, per_item: Sequence[bool]) -> list[Slot]:
        """A slot for each field. The request's are `joined` in one run, and so are the items'."""
        runs = [self.slot(width * per_item.count(side), side) for side in (False, True)]
        return [runs[s].part(width * per_item[:i].count(s), width) for i, s in enumerate(per_item)]

    def constant(self, values: Tensor) -> Slot:
        self._constants.append((slot := self.slot(values.numel(), False), values.flatten()))
        return slot

    def finished(self, result: Slot) -> Engine:
        constants = torch.zeros(self._widths[False], dtype=torch.float32)
        for slot, values in self._constants:
            constants[slot.offset : slot.offset + slot.width] = values
        self.steps = _on_huge_pages(self.steps)
        steps = engine.compiled(self.steps)
        program = engine.Program(steps, constants, self._widths[True], self.tile, result)
        return Engine(program, self.steps, list(self._columns))

    # Fields

    def _column(self, key: Any, holds_ids: bool, *shape: int | None, numeric: Any = None) -> int:
        column = Column(key, key not in self.request, holds_ids, shape, numeric)
        return self._columns.setdefault(column, len(self._columns))

    def embedded(self, embedding: nn.Module) -> list[Slot]:
        """Each field's vector, as `embedding` gives it."""
        module: Any = stock(embedding, FieldEmbedding, ReadyEmbeddings)
        if isinstance(module, FieldEmbedding):
            places = module.layout.places
            names = {p.width: names_of(p.width) for p in places}
            tables = {
                w: Table(getattr(module, names[w][0])) for w in {p.width for p in places if p.rows}
            }
            projections = {w: getattr(module, name) for w, (_, name) in names.items() if w}
            sizes = [tables[0].weight] if 0 in tables else list(projections.values())
            return self.fields(places, sizes[0].shape[-1], tables, projections)
        count, width = module.sizes
        slots = self.side_by_side(width, [i not in self.request for i in range(count)])
        for i, out in enumerate(slots):
            self.steps.append(engine.ReadNumbers(column=self._column(i, False, width), out=out))
        return slots

    def fields(
        self,
        places: Sequence[Place],
        width: int,
        tables: dict[int, Table],
        projections: dict[int, Tensor],
    ) -> list[Slot]:
        """Each field's vector, from the tables and the projections of each `Place.width`.

        The smallest fields, the items' first, will have their rows of a wide layer precomputed.
        Those tables take at most twice the memory of that layer.
        """
        small, budget = [], 2 * len(places) * width
        for p in sorted(places, key=lambda p: (p.name in self.request, p.rows)):
            if p.kind == "Categorical" and not p.width and p.padding < 0 and p.rows <= budget:
                small.append(p.name)
                budget -= p.rows
        order = sorted(places, key=lambda p: p.name in small)  # so that the others make one run
        slots = self.side_by_side(width, [p.name not in self.request for p in order])
        sides = [name not in self.request for name in small]
        ids = dict(zip(small, self.side_by_side(1, sides), strict=True))
        for p, out in zip(order, slots, strict=True):
            if p.kind in ("Numeric", "Dense"):
                own = self._numbers(p)
                matrix = tables[p.width].of(p).rows(p.width or width) if p.rows else None
            else:
                own, matrix = self.slot(p.width, out.per_item) if p.width else out, None
                self._read_rows(p, tables[p.width].of(p), ids.get(p.name, ABSENT), own)
            if p.width:
                projection = projections[p.width][p.matrix]
                matrix = projection if matrix is None else (matrix.T * projection).sum(0)[None]
            if matrix is not None:
                self.pointwise(self.linear([own], matrix.T), out=out)
        by_name = {p.name: out for p, out in zip(order, slots, strict=True)}
        return [by_name[p.name] for p in places]

    def _numbers(self, p: Place) -> Slot:
        if p.name not in self.numbers:
            dense = p.kind == "Dense"
            column = self._column(p.name, False, *[p.width] * dense, numeric=None if dense else p)
            out = self.slot(p.width if dense else 1, p.name not in self.request)
            self.steps.append(engine.ReadNumbers(column=column, out=out))
            self.numbers[p.name] = out
        return self.numbers[p.name]

    def _read_rows(self, p: Place, table: Table, id_slot: Slot, out: Slot) -> None:
        weight = table.weight.detach().contiguous()
        if weight.shape[1] * (4 if weight.dtype == torch.int32 else 1) < out.width:
            raise Unsupported
        second = p.second_ids().contiguous() if p.firsts else None
        step = engine.ReadRows(
            column=self._column(p.name, True, *[None] * (p.kind == "MultiValued")),
            values=p.values,
            unknown=f"hash {p.rule}" if p.unknown == "hash" else p.unknown,
            padding=p.padding,
            negative=p.negative * (p.rule != 1),
            alias=VALUE_AT_PADDING * p.alias,
            mean=p.mean,
            table=weight,
            row_of=table.row_of,
            scale=table.scale,
            second=second,
            id=id_slot,
            out=out,
        )
        self.steps.append(step)
        if id_slot.width:
            rows = table.rows(out.width)
            self.small[out] = SmallField(id_slot, rows if second is None else rows + rows[second])

    # Layers

    def linear(self, x: Sequence[Slot], weight: Tensor, bias: Tensor | None = None) -> Slot:
        """`F.linear` of the slots `x`, taken as one vector."""
        width, widths = len(weight), [slot.width for slot in x]
        if weight.shape[1] != sum(widths) or not (bias is None or bias.shape == (width,)):
            raise Unsupported
        total = self.constant(weight.new_zeros(width) if bias is None else bias)
        if len(x) == 1 and (out := self._as_second_layer(x[0], weight, total)):
            return out
        parts = sorted(map(_Part, x, weight.T.split(widths)), key=attrgetter("slot"))
        tabled = self.small if width >= NARROWEST_TABLE else {}
        for per_item in sorted({slot.per_item for slot in x}):
            own = [part for part in parts if part.slot.per_item == per_item]
            out = self.slot(width, per_item)
            if per_item and len(runs := _runs(own)) == 1 and WIDENING * runs[0].slot.width <= width:
                self._widened.append((out, total, runs[0]))
            if small := [part for part in own if part.slot in tabled]:
                self._add_rows(small, total, out)
                total = out
            for slot, rows in _runs([part for part in own if part.slot not in tabled]):
                self._multiply(slot, rows, total, out)
                total = out
        return total

    def _multiply(self, x: Slot, rows: Tensor, start: Slot, out: Slot) -> None:
        """Adds the step `out = start + x @ rows`.

        The product reads x once to find its zeros, so it takes over a ReLU of x that was the last
        step.
        """
        last = self.steps[-1]
        rectify = type(last) is engine.Pointwise and last == (x, "relu", ABSENT, ABSENT, ABSENT, x)
        if rectify:
            self.steps.pop()
        step = engine.Multiply(x=x, rectify=rectify, weight=in_panels(rows), start=start, out=out)
        self.steps.append(step)

    def _as_second_layer(self, h: Slot, weight: Tensor, bias: Slot) -> Slot | None:
        """Makes one step of this layer and the ReLU before it, if that is all that has happened to
        the result of a widening layer. Nothing may read h later.

        csrc/cpu/ranker_second_layer.h explains the gain.
        """
        last = self.steps[-1]
        changes = [s for s in self.steps if s.out == h and type(s) is engine.Pointwise]
        if len(changes) != 1 or changes[0] is not last or len(weight) < NARROWEST_TABLE:
            return None
        if last != (h, "relu", ABSENT, last.times, ABSENT, h) or last.times.per_item:
            return None
        found = [each for each in self._widened if 0 <= h.offset - each[0].offset < each[0].width]
        if not (h.per_item and found) or WIDENING * found[0][2].slot.width > h.width:
            return None
        z, start, first = found[0]
        offset = h.offset - z.offset  # h is a part of z after `branches`
        self.steps[-1] = engine.MultiplyRectified(
            index=sum(type(step) is engine.MultiplyRectified for step in self.steps),
            z=h,
            gate=last.times if last.times.width else self.constant(weight.new_ones(h.width)),
            weight=in_panels(weight.T),
            start=bias,
            x=first.slot,
            first=first.rows[:, offset : offset + h.width].contiguous(),
            z_start=start.part(offset, h.width),
            out=(out := self.slot(len(weight), True)),
        )
        return out

    def _add_rows(self, parts: Sequence[_Part], start: Slot, out: Slot) -> None:
        """Adds a step that reads each small field's share of a layer as one precomputed row, in
        place of a product.
        """
        ids: list[list[int]] = []
        tables: list[Tensor] = []
        for slot, weight in parts:
            id_slot, vectors = self.small[slot]
            ids.append([id_slot.offset, sum(len(t) for t in tables)])
            tables.append(vectors.double() @ weight.double())  # whatever the matmul precision is
        table = padded(torch.cat(tables).float())
        self.steps.append(engine.AddRows(table=table, ids=torch.tensor(ids), start=start, out=out))

    def pointwise(
        self,
        x: Slot,
        activation: str = "identity",
        *,
        slopes: Slot = ABSENT,
        times: Slot = ABSENT,
        plus: Slot = ABSENT,
        out: Slot | None = None,
    ) -> Slot:
        """`activation(x) * times + plus`. Without `out` it overwrites x, where that has room."""
        others = [slot for slot in (slopes, times, plus, out) if slot and slot.width]
        if any(slot.width != x.width for slot in others):
            raise Unsupported
        if out is None:
            grows = not x.per_item and any(slot.per_item for slot in others)
            out = self.slot(x.width, True) if grows else x
        self.steps.append(
            engine.Pointwise(
                x=x, activation=activation, slopes=slopes, times=times, plus=plus, out=out
            )
        )
        return out

    def by_group(self, x: Slot, size: int, rule: str, eps: float = 0.0) -> Slot:
        """The "max", "size", "softmax" or "normalise" of each run of `size` values."""
        if x.width % size:
            raise Unsupported
        out = self.slot(x.width // size if rule in ("max", "size") else x.width, x.per_item)
        self.steps.append(engine.ByGroup(x=x, size=size, rule=rule, eps=float(eps), out=out))
        return out

    def by_field(self, x: Sequence[Slot], size: int, rule: str, eps: float = 0.0) -> list[Slot]:
        """`by_group` of each of the fields that one `side_by_side` gave."""
        results: dict[Slot, Slot] = {}
        for side in {slot.per_item for slot in x}:
            own = sorted(slot for slot in x if slot.per_item == side)
            out = self.by_group(joined(own), size, rule, eps)
            width = out.width // len(own)
            results |= {slot: out.part(i * width, width) for i, slot in enumerate(own)}
        return [results[slot] for slot in x]

    def layers(self, x: Sequence[Slot], modules: Iterable[Any]) -> Slot:
        """Stock layers in a row, on the slots `x` taken as one vector. It leaves x as it is."""
        return self._in_turn(x, list(_layers_of(modules)), overwrite=False)

    def branches(self, x: Sequence[Slot], stacks: Iterable[nn.Module]) -> list[Slot]:
        """`layers` for several stacks on the same x, whose first Linears become one product."""
        rests = [list(_layers_of([stack])) for stack in stacks]
        weights, biases = zip(*map(_take_linear, rests), strict=True)
        if len({weight.shape[1] for weight in weights}) != 1:
            raise Unsupported
        first, results, offset = self.linear(x, torch.cat(weights), torch.cat(biases)), [], 0
        for weight, rest in zip(weights, rests, strict=True):
            results.append(self._in_turn([first.part(offset, len(weight))], rest, overwrite=True))
            offset += len(weight)
        return results

    def _in_turn(self, x: Sequence[Slot], layers: list[Any], overwrite: bool) -> Slot:
        while layers:
            if len(x) > 1 or isinstance(layers[0], nn.Linear):
                x = [self.linear(x, *_take_linear(layers))]
            else:
                out = x[0] if overwrite else self.slot(x[0].width, x[0].per_item)
                x = [self._activation(x[0], layers.pop(0), out)]
            overwrite = True
        if len(x) != 1:
            raise Unsupported
        return x[0]

    def _activation(self, x: Slot, layer: Any, out: Slot) -> Slot:
        if isinstance(layer, nn.BatchNorm1d):
            scale, shift = map(self.constant, scale_and_shift(layer))
            return self.pointwise(x, times=scale, plus=shift, out=out)
        if isinstance(layer, nn.PReLU):
            slopes: Tensor = stock(layer, nn.PReLU).weight
            slopes = slopes.expand(x.width) if slopes.numel() == 1 else slopes
            return self.pointwise(x, slopes=self.constant(slopes), out=out)
        names: dict[Any, str] = {kind: name for name, kind in WITHOUT_WEIGHTS.items()}
        if getattr(stock(layer, *names), "approximate", "none") != "none":
            raise Unsupported
        return self.pointwise(x, names[type(layer)], out=out)
