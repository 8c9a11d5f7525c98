"""Internal: what users hold: jitted functions, lowered calls and profiles."""
