"""Check values inside a compiled program. Give "cuda" as the argument to run it on a GPU."""

import sys

import numpy as np

import fusee

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"


@fusee.jit(device=device)
def log_of_picked(x, indices):
    picked = x[indices]
    fusee.device_assert(picked > 0, "only positive values have a logarithm")
    return np.log(picked)


def attempt(x, indices):
    try:
        # The CPU raises from the call. A GPU doesn't wait, so it raises when the result is read.
        print(np.asarray(log_of_picked(x, np.array(indices))))
    except (fusee.DeviceAssertionError, IndexError) as error:
        print(f"{type(error).__name__}: {error}")
    except fusee.DeviceError as error:
        sys.exit(str(error))


x = np.array([1.0, -2.0, 3.0])
attempt(x, [0, 1])  # the assertion fails
attempt(x, [0, 7])  # so does the bounds check, which comes first and is the one reported
attempt(x, [0, 2])  # the device is still usable

# Both checks run in the kernel that does the work.
assert log_of_picked.lower(x, np.array([0, 2])).stats.kernels == 1
