"""Rewrites a function's syntax tree, so that its statements call the hooks of `fusee.frontend`."""
