"""Python runs this file when it starts, so the lessons' kernels and the tests' subprocesses get the GPU too."""

import os
import traceback

try:
    import tests.startup.sitecustomize  # noqa: F401  (Python runs only one file of this name)
    from tests.pretend_gpu import libraries, ops, runtime, tensors

    for part in (tensors, ops, runtime, libraries):
        part.install()
except Exception:  # Python would go on without the GPU, and every CUDA test would skip
    traceback.print_exc()
    os._exit(1)
