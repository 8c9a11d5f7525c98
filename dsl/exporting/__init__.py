"""`export`: a function as one C file and its header."""
