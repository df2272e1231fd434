"""Copies of live modules."""

import copy
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import sharding

Module = TypeVar("Module", bound=nn.Module)


@torch.no_grad()
def independent(root: Module, *, own_memory: bool = True) -> Module:
    """`deepcopy`, which alone refuses pruned and sharded modules. The copy is frozen and whole."""
    memo: dict[int, Any] = {}
    shells = []
    for module in root.modules():
        for t in chain(module.parameters(False), module.buffers(False), vars(module).values()):
            if isinstance(t, Tensor) and id(t) not in memo and not nn.parameter.is_lazy(t):
                value = sharding.whole(t).detach()
                value = value.clone() if own_memory else value
                memo[id(t)] = nn.Parameter(value, False) if isinstance(t, nn.Parameter) else value
        if sharding.is_sharded(module):
            memo[id(module)] = object.__new__(type(module).__mro__[2])  # the class before FSDP's
            shells.append(module)
    cleaned = {module: sharding.unsharded_attributes(module) for module in root.modules()}
    for module, attributes in cleaned.items():
        for name in attributes:
            memo[id(vars(module)[name])] = type(attributes[name])()
    for module, attributes in cleaned.items():
        for name, value in attributes.items():
            memo[id(vars(module)[name])].update(copy.deepcopy(value, memo))
    for module in shells:
        vars(memo[id(module)]).update(copy.deepcopy(module.__getstate__(), memo))
    result = copy.deepcopy(root, memo).eval()
    for parameter in result.parameters():
        parameter.requires_grad = False  # lazy ones refuse requires_grad_
    return result
