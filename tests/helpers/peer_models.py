"""Other libraries' small FiBiNETs. They need `./run extras`."""

from functools import partial

import peers
import pytest
import torch
from torch import nn

BUILD = peers.BUILD | {
    "fuxictr-v1": partial(peers.FuxiFiBiNET, bilinear=peers.fuxi.BilinearInteraction)
}


libraries = pytest.mark.parametrize("library", BUILD)


def small(library, kind="interaction"):
    model = BUILD[library]([7] * 6, 4, [8], kind)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            nn.init.normal_(parameter, std=0.5)
    return model, torch.randint(7, (9, 6))
