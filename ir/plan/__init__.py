"""From a graph to a plan: what is stored, what fuses, and where it lives in memory."""
