"""Internal: functions of functions: derivatives, `vmap` and control flow."""
