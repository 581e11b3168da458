"""What a check would ask of an accelerator, counted on an imitation of one."""

from functools import partial
from itertools import product

import torch

from gradconf import gradcheck
from gradconf.function.space import LARGEST_ON_THE_HOST
from tests.functions import leaf, sine
from tests.operators import torch_gradcheck
from tests.stand_in import DEVICE, stand_in


def traffic():
    """How often a passing check waits for the device, and how often it uploads a tensor."""
    fast_mode = partial(torch_gradcheck, fast_mode=True, eps=1e-3, atol=1e-2, rtol=1e-2)
    for dtype, size in product((torch.float64, torch.float32), (100, LARGEST_ON_THE_HOST)):
        for name, check in ("gradconf", gradcheck), ("torch, fast mode", fast_mode):
            with stand_in() as counts:
                x = leaf(size, dtype=dtype, device=DEVICE)
                counts.clear()
                check(sine, (x,))
            print(
                f"  sin, {size:6,} of {dtype}, {name:16}: {counts['synchronisations']:3} "
                f"synchronisations, {counts['uploads']:3} uploads"
            )
