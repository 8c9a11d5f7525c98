"""Internal: the stand-ins for arrays and scalars that record a function as a graph."""
