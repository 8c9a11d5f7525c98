"""What a plan is made for."""

from dataclasses import dataclass

from fusee.ir.targets import DEFAULT, Tuning
from fusee.ir.targets.target import Target


@dataclass(frozen=True)
class Options:
    device: str = "cpu"  # where values that could be made anywhere are made
    tuning: Tuning = DEFAULT
    interprets_triton: bool = False  # GPU kernels run on host memory
    deterministic: bool = False
    any_shape: bool = False  # sizes are launch parameters, so that other shapes can run the same machine code
    in_loop: bool = False  # the graph is part of a loop's body

    def target(self, device: str | None = None) -> Target:
        is_cpu = (device or self.device) == "cpu" and not self.interprets_triton
        return self.tuning.cpu if is_cpu else self.tuning.gpu
