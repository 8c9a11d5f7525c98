"""Internal: what a call's arguments and results are made of: trees of containers, and arrays on a device."""
