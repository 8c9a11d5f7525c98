"""Control-flow operations. A region is a closed graph: what it needs from outside is an operand."""

from fusee.ir.control.calls import Checkpoint, CustomJvp, CustomVjp
from fusee.ir.control.cond import Cond
from fusee.ir.control.loop import Loop

__all__ = ["Checkpoint", "Cond", "CustomJvp", "CustomVjp", "Loop"]
