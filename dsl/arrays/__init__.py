"""Internal: `fusee.Array`, and where arrays are placed."""

from fusee.arrays.eager import Array, _unpickle

__all__ = ["Array", "_unpickle"]
