"""`patch` and `unpatch`, and the fused forwards that a patched module runs.

A patched module is the same object under a subclass of its own class. A bound method set on the
instance would stay tied to it in DataParallel's replicas, and would not pickle.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from ..io.config import copied
from ..nn.linear import Embedded, Pairs, pair_layer
from ..nn.mlp import run_layers
from ..ops.bilinear_interaction import bilinear_interaction, count_pairs
from ..runtime import tracing
from ..runtime.selection import use_backend
from ._libraries import (
    BILINEARS,
    DEEPCTR_DNN,
    SENETS,
    FuxiCTR,
    Library,
    Unfit,
    bilinear_of,
    excitation_of,
    is_patched,
    library_of,
    path_of,
    unpatched,
)
from ._stacks import check_stack, holds_linears, is_stack, is_too_small, run_stack

PROBE_BATCH, _PROBE_IDS = 8, 4
_LOOKALIKE = re.compile(r"senet(layer)?$|squeeze_?excit|bilinear_?interaction", re.IGNORECASE)
_OTHER_SIZES = "it was built for another number of fields"


def _senet(layer: nn.Module, x: Tensor) -> Tensor:
    senet = excitation_of(layer)
    if x.dim() != 3 or not x.shape[1] == senet.w1.shape[1] == senet.w2.shape[0]:
        raise Unfit(_OTHER_SIZES)
    return senet.reweight(x)


def _bilinear(layer: nn.Module, x: Tensor) -> Tensor:
    matrices = bilinear_of(layer)
    if x.dim() != 3 or not matrices.fits(x.shape[1]):
        raise Unfit(_OTHER_SIZES)
    return bilinear_interaction(x, matrices.weight, kind=matrices.kind)


def _fibinet(library: Library, model: nn.Module, inputs: Any) -> Any:
    """The whole model, with its pairs fused into its first Linear."""
    parts = library.parts(model)
    senet, matrices = excitation_of(parts.senet), parts.matrices()
    x, columns, beside = library.embed(model, inputs)
    if not all(each.fits(x.shape[1]) for each in matrices):
        raise Unfit(_OTHER_SIZES)
    *dense, others = parts.first_weights(count_pairs(x.shape[1]) * x.shape[2])
    raw, reweighted = (
        Pairs(m.weight, half, m.kind) for m, half in zip(matrices, dense, strict=True)
    )
    ids = None
    if x.is_cpu and len(columns) == x.shape[1]:  # only a CPU gains by ids that repeat
        none = x.new_full(x.shape[:1], -1, dtype=torch.int64)
        ids = torch.stack([none if column is None else column for column in columns], 1)
    out = pair_layer(Embedded(x, ids), senet, raw, reweighted, parts.stack[0].bias)
    if beside:
        out = out + F.linear(torch.cat(beside, 1), others)
    return library.finish(model, inputs, run_layers(parts.stack[1:], out))


def _route(kind: type) -> tuple[str, Callable[[Any, Any], Any]]:
    """The op's name for the report, and the fused forward, which may raise `Unfit`."""
    if (library := library_of(kind)) is not None:
        return "bilinear_linear", partial(_fibinet, library)
    if path_of(kind) in SENETS:
        return "squeeze_excite", _senet
    if is_stack(kind):
        return "dense_layer", run_stack
    return "bilinear_interaction", _bilinear


def _blank(original: type) -> object:
    """What pickles of patched modules call. It must keep its name and its module."""
    return object.__new__(_patched_class(original))


@cache
def _patched_class(original: Any) -> type[nn.Module]:
    fused, argument = _route(original)[1], list(inspect.signature(original.forward).parameters)[1]
    stack = is_stack(original)

    @wraps(original.forward)  # torch.fx and jit.script read its signature and source
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get(argument)
        if stack and is_too_small(x):
            return original.forward(self, *args, **kwargs)
        # Tracers and exporters record the original code, so that their graphs need no gatekern.
        traced = isinstance(x, Proxy) or tracing.mode() in ("export", "jit")
        if not traced and x is not None and len(args) + len(kwargs) == 1:
            try:
                return fused(self, x)
            except Unfit:
                pass
        return original.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (original,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_unpatched": original}
    return type(original.__name__, (original,), members | {"__module__": __name__})


@contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """Draws the same numbers each time, and leaves the caller's random state as it was."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        torch.default_generator.manual_seed(0)
        if on_gpu:
            torch.cuda.default_generators[device.index].manual_seed(0)
        yield


def copy_with(model: nn.Module, replace: Callable[[nn.Module, Tensor], Tensor]) -> Any:
    """New modules with replaced tensors. Other attributes, such as an optimizer, are shared."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        memo |= {id(v): v for v in vars(module).values() if not isinstance(v, dict | nn.Module)}
        for t in (*module.parameters(False), *module.buffers(recurse=False)):
            memo[id(t)] = replace(module, t)
    return copied(model, memo)


def _probe_weight(device: torch.device, holder: nn.Module, t: Tensor) -> Tensor:
    """Random weights at whose scale every layer shows in the result. Tables get a few rows."""
    if not (isinstance(t, nn.Parameter) and t.is_floating_point()):
        return t.to(device, torch.float32 if t.is_floating_point() else t.dtype, copy=True)
    shape, std = list(t.shape), max(1, t.shape[-1]) ** -0.5 if t.dim() > 1 else 0.5
    if isinstance(holder, nn.Embedding):
        shape[0] = max(_PROBE_IDS, (holder.padding_idx or 0) + 1)
        std = 1.0 if shape[1] > 1 else 0.1
    return nn.Parameter(std * torch.randn(shape, dtype=torch.float32, device=device))


def _probe_input(module: nn.Module, device: torch.device) -> Any:
    def draw(_: str, length: int) -> Tensor:
        return torch.randint(_PROBE_IDS, (PROBE_BATCH, length)[: 1 + bool(length)], device=device)

    if (library := library_of(type(module))) is not None:
        library.parts(module)
        return library.inputs(module, draw)
    if path_of(type(module)) == DEEPCTR_DNN:
        width = next(m.in_features for m in module.modules() if isinstance(m, nn.Linear))
        return torch.randn(PROBE_BATCH, width, dtype=torch.float32, device=device)
    if path_of(type(module)) in SENETS:
        fields, width = excitation_of(module).w1.shape[1], 4
    else:
        weight, _, pairs = bilinear_of(module)
        fields, width = int((2 * (pairs or 6)) ** 0.5) + 1, weight.shape[-1]  # F(F-1)/2 = pairs
    return torch.randn(PROBE_BATCH, fields, width, dtype=torch.float32, device=device)


def check_formula(module: nn.Module) -> None:
    """Raises `Unfit` unless the module's own forward equals the fused one, in both modes.

    Another release of a library may compute something else under the same name. The comparison
    runs on a copy with random weights, as the real ones may be too small to show a difference.
    """
    kind = unpatched(type(module))
    if "forward" in vars(module):  # a hook on the module itself would still run
        raise Unfit("it has a forward of its own")
    if kind.forward is nn.Sequential.forward:
        return
    device = next(module.parameters()).device if library_of(kind) else torch.device("cpu")
    try:
        with seeded(device), torch.no_grad(), use_backend("reference"):
            inputs = _probe_input(module, device)
            copy = copy_with(module, partial(_probe_weight, device))
            for training in (False, True):
                with seeded(device):  # for dropout
                    ours = _route(kind)[1](copy.train(training), inputs)
                with seeded(device):
                    theirs = kind.forward(copy, inputs)
                torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
    except (AssertionError, AttributeError, LookupError, TypeError, RuntimeError) as error:
        raise Unfit("its forward computes another formula than gatekern's") from error


def _is_of_fibinet(module: nn.Module) -> bool:
    """Whether it is a FiBiNET or one of its layers, or by its name may be one."""
    kind = type(module)
    if isinstance(library := library_of(kind), FuxiCTR):
        return any(path_of(type(part)) in SENETS for part in module.children())
    if library is not None or any(path_of(base) in SENETS | BILINEARS for base in kind.__mro__):
        return True
    return bool(_LOOKALIKE.search(kind.__name__)) and "gatekern." not in path_of(kind)


@dataclass(frozen=True, repr=False)
class PatchReport:
    """What `patch` or `unpatch` did. Printing it gives one line for each module.

    The keys are the modules' names in the model, and "" is the model itself.

    Attributes:
        changed: for each changed module, the op that it now runs, or that it ran before `unpatch`.
        skipped: for each candidate module that was left alone, the reason.

    Example:
        >>> from torch import nn
        >>> wide, narrow = (nn.Sequential(nn.Linear(n, n), nn.ReLU()) for n in (400, 8))
        >>> report = gatekern.patch(nn.ModuleDict({"wide": wide, "narrow": narrow}))
        >>> report.changed
        {'wide': 'dense_layer'}
        >>> report.skipped
        {'narrow': 'its Linears have under 96 inputs or outputs, too few to gain'}
    """

    changed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [f"changed {name or 'the model'}: {op}" for name, op in self.changed.items()]
        lines += [f"skipped {name or 'the model'}: {why}" for name, why in self.skipped.items()]
        return "\n".join(lines) or "no module to change"


def _modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    return list(model.named_modules())


def _runs_its_linears(module: nn.Module) -> bool:
    """Whether the stacks inside a module must stay as they are.

    Our own layers and models, and the fused forwards here, read those stacks' weights or classes.
    """
    paths = [path_of(base) for base in type(module).__mro__]
    if any(p in SENETS | BILINEARS or p == DEEPCTR_DNN or p.startswith("gatekern.") for p in paths):
        return True
    return is_patched(type(module)) and library_of(type(module)) is not None


def patch(model: nn.Module) -> PatchReport:
    """Speeds up an existing model in place, by switching its modules to the fused ops.

    - An `nn.Sequential` of Linears and ReLUs, or a DeepCTR-Torch `DNN`, skips the ReLUs' zeros and
      multiplies repeated embeddings once. This applies on a CPU, to Linears with at least 96 inputs
      and outputs, in batches of at least 256 rows and 10^8 multiply-adds.
    - The SENet and bilinear layers of FuxiCTR, DeepCTR-Torch and Torch-RecHub become one op each,
      on a CPU or a GPU. In those libraries' whole FiBiNETs, the pairs are also fused with the first
      Linear, and are never stored.

    Each module stays the same object, and an instance of its class. Parameters, `state_dict` keys,
    hooks and optimizers stay valid, and results change only by rounding. Patch before
    `torch.compile` or `fully_shard`. Exporters record the original code, but a pickle of a patched
    model needs gatekern.

    Args:
        model: any module, already on the device where it will run.

    Returns:
        A `PatchReport` of the modules that changed, and of why others did not.

    Raises:
        TypeError: `model` is not an `nn.Module`.

    Example:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(624, 400), nn.ReLU(), nn.Linear(400, 1))
        >>> before = model(x := torch.randn(512, 624))
        >>> gatekern.patch(model)
        changed the model: dense_layer
        >>> torch.allclose(model(x), before, atol=1e-5)
        True
    """
    report, inner = PatchReport(), set[nn.Module]()
    for name, module in _modules(model):
        kind: Any = type(module)
        of_fibinet = _is_of_fibinet(module)
        if is_patched(kind):
            report.skipped[name] = "it is already patched"
        elif of_fibinet or (module not in inner and holds_linears(module)):
            try:
                if not of_fibinet:
                    check_stack(module)
                check_formula(module)
            except Unfit as error:
                report.skipped[name] = str(error)
            else:
                module.__class__, report.changed[name] = _patched_class(kind), _route(kind)[0]
        if module not in inner and _runs_its_linears(module):
            inner.update(module.modules())
    return report


def unpatch(model: nn.Module) -> PatchReport:
    """Undoes `patch`, in place. A pickle of the model then loads without gatekern.

    Args:
        model: a patched model, or a copy of one.

    Returns:
        A `PatchReport` whose `changed` lists the modules that got their own class back.

    Example:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(624, 400), nn.ReLU(), nn.Linear(400, 1))
        >>> gatekern.patch(model).changed == gatekern.unpatch(model).changed
        True
        >>> type(model) is nn.Sequential
        True
    """
    report = PatchReport()
    for name, module in _modules(model):
        if (original := unpatched(type(module))) is not type(module):
            module.__class__, report.changed[name] = original, _route(original)[0]
        elif is_patched(original):
            report.skipped[name] = f"it has since become a {original.__name__}"
    return report
