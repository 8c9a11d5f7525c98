"""The modules that stored pickles name, and where their contents are now."""

import importlib
import sys

MOVED = {
    "calling.trees": "values.containers",
    "debugging": "transformations.debugging",
    "derivatives": "transformations.derivatives",
    "flow": "transformations.flow",
    "mapping": "transformations.mapping",
    "namespace": "namespaces.numpy_names",
    "placement": "arrays.placement",
    "profiling": "calling.profiling",
    "standard": "namespaces.standard",
}

for _old, _new in MOVED.items():
    sys.modules[f"fusee.{_old}"] = importlib.import_module(f"fusee.{_new}")
vars(sys.modules["fusee.derivatives"])["custom_vjp"] = importlib.import_module("fusee.transformations.rules").custom_vjp
