"""Traces loops and branches as regions of the graph."""
