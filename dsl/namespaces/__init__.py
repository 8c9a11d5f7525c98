"""Internal: the functions that `fusee`, `fusee.fft`, `fusee.linalg` and `fusee.random` export."""
