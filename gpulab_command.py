"""Starts the `gpulab` command without importing the package, so that its help and usage errors are instant.

`import gpulab` takes seconds: it loads torch and Warp to register the ops, without which a saved search does not load.
"""

import runpy
from pathlib import Path


def main() -> None:
    runpy.run_path(str(Path(__file__).parent / "gpulab/commands/cli.py"), run_name="__main__")
