"""What each kind of hardware can do, and every number that the compiler is tuned by.

`target.py` has what the planner asks of any target. `cpu.py` and `gpu.py` complete it, and add their backend's numbers.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import TypeVar

from fusee.ir.targets.cpu import Cpu
from fusee.ir.targets.gpu import Card, Gpu

Choices = TypeVar("Choices")


@dataclass(frozen=True, eq=False)
class Tuning:
    """The tables that a call is compiled with. To try others, call under `modes.changed(tuning=...)`."""

    cpu: Cpu = Cpu()
    gpu: Gpu = Gpu()

    def revise(self, choices: Choices) -> Choices:
        """The last word on each kernel's `Tiling` or `Blocks`. A subclass may override or search them here."""
        return choices


DEFAULT = Tuning()
# It unrolls nothing, and leaves products to the library.
EAGER = Tuning(
    Cpu(least_tiled_work=math.inf), Gpu(has_few_blocks=True, tiny_axis=1, short_sum=1, least_tiled_work=math.inf)
)


@functools.lru_cache(64)
def for_card(tuning: Tuning, card: Card) -> Tuning:
    if card.has_quick_bfloat16:
        return tuning
    return replace(tuning, gpu=replace(tuning.gpu, splits_float32=False, rounds_to_bfloat16=card.capability >= 80))
