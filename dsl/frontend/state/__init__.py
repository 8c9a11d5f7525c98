"""What a function reads from outside and writes there: its arguments, globals, closures, classes and all they hold.

The function never sees one of those objects, only a mirror of it, which starts empty. As it reads, the mirror is filled
with stand-ins and more mirrors, and each read becomes a line of the Python that later calls run first (`reads.py`).
Afterwards, what differs in the mirrors is what each call must write to the real objects (`parts.py`).

Only rewritten code can fill a mirror as it goes. Before any other code gets one, it is opened: all of it is read.
"""
