"""Look at what jit makes of a function: the graph, the plan and the generated code. Nothing here runs it."""

import importlib.util

import numpy as np

import fusee


def layer(x, weights, bias):
    hidden = np.maximum(x @ weights + bias, 0)
    return hidden - hidden.mean(axis=1, keepdims=True)


args = np.ones((64, 32)), np.ones((32, 128)), np.ones(128)
lowered = fusee.jit(layer).lower(*args)

print("The optimised graph:", lowered.ir, sep="\n")
print("The steps of one call:", lowered.explain(), sep="\n")
print("The C:", lowered.source, sep="\n")

# BLAS does the product, and everything after it is one kernel.
assert (lowered.stats.library_calls, lowered.stats.kernels) == (1, 1)

# The GPU's code can be read without a GPU. Building it needs only Triton.
for_gpu = fusee.jit(layer, backend="triton").lower(*args)
print("The Triton:", for_gpu.source, sep="\n")
if importlib.util.find_spec("triton"):
    for_gpu.compile()
    print("It compiles for the GPU.")
