"""Internal: devices, memory, streams, library calls, and running a plan."""
