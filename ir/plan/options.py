"""What a plan is made for."""

from dataclasses import dataclass

from fusee.ir.sizes import Facts
from fusee.ir.targets import DEFAULT, Tuning
from fusee.ir.targets.target import Target


@dataclass(frozen=True)
class Options:
    device: str = "cpu"  # where values that could be made anywhere are made
    tuning: Tuning = DEFAULT
    interprets_triton: bool = False  # GPU kernels run on host memory
    deterministic: bool = False
    facts: Facts | None = None  # about the sizes that differ between calls, if there are any
    is_exported: bool = False  # it will run with no table
    in_loop: bool = False  # the graph is part of a loop's body
    is_sequential: bool = True  # no loop around it has independent trips

    def target(self, device: str | None = None) -> Target:
        is_cpu = (device or self.device) == "cpu" and not self.interprets_triton
        return self.tuning.cpu if is_cpu else self.tuning.gpu
