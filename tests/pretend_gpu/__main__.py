"""`python -m tests.pretend_gpu COMMAND...` runs a command in which every Python process finds a pretended GPU.

Its tensors are CPU tensors with a mark. That proves logic, and says nothing about speed or about a real driver.
"""

import os
import sys
from pathlib import Path

HERE = Path(__file__).parent

if len(sys.argv) < 2:
    sys.exit("usage: python -m tests.pretend_gpu COMMAND...")
paths = [str(HERE / "startup"), str(HERE.parents[1]), os.environ.get("PYTHONPATH", "")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_WAIT_POLICY": "PASSIVE"}
os.execvp(sys.argv[1], sys.argv[1:])
