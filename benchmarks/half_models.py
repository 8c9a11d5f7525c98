"""The networks of `models.py` in float16. Run with `--suite half_models`."""

import models
import numpy as np


def _in_halves(make):
    def workload(xp, data, big):
        function, args = make(xp, data, big)
        return function, [x.astype(np.float16) if x.dtype == np.float32 else x for x in args]

    return workload


WORKLOADS = {name: _in_halves(make) for name, make in models.WORKLOADS.items()}
