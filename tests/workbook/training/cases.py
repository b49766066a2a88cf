"""Small simulations whose fields are formulas, and ways to run `train_parts` on them."""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
from unittest import mock

import meshio
import numpy as np
from scipy.spatial import Delaunay

from gpulab.workbook import train_parts
from tests.helpers import ROOT

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def write_case(path, seed, *, dimensions=2, nodes=80, speed=10.0, **changes):
    """Flow into a corner of the unit square or cube, in Pa and m/s, with Uz = 0. Returns its points and fields."""
    points = np.random.default_rng(seed).uniform(size=(nodes, dimensions))
    velocity = speed * np.c_[points[:, 0], -points[:, 1], np.zeros(nodes)]
    fields = {"p": 101325 - 0.6 * (velocity**2).sum(1), "U": velocity, "inlet": np.full(nodes, speed)} | changes
    cells = [("triangle" if dimensions == 2 else "tetra", Delaunay(points).simplices)]
    meshio.Mesh(np.pad(points, ((0, 0), (0, 3 - dimensions))), cells, point_data=fields).write(path)
    return points, {name: values.reshape(nodes, -1) for name, values in fields.items()}


def write_grid(path, side=8, *, size=7.0, corner=(0, 0), rows=None, **changes):
    """A square grid with p = x, measured from its corner, and a constant inlet. A change may be one number."""
    rows = rows or side
    x, y = (axis.ravel() for axis in np.meshgrid(np.linspace(0, size, side), np.linspace(0, size, rows)))
    ids = np.arange(len(x)).reshape(rows, side)
    quads = np.stack([ids[:-1, :-1], ids[:-1, 1:], ids[1:, 1:], ids[1:, :-1]], -1).reshape(-1, 4)
    fields = {"p": x, "inlet": 10.0} | changes
    fields = {name: np.full(len(x), values) if np.isscalar(values) else values for name, values in fields.items()}
    meshio.Mesh(np.c_[x + corner[0], y + corner[1], 0 * x], [("quad", quads)], fields).write(path)
    return x


def run(flags, device="cpu"):
    """One rank, in this process. Later flags override the small model's."""
    with mock.patch.dict(os.environ, LOOPBACK):
        train_parts.main(shlex.split(f"--checkpoint run.pt --hidden 8 --layers 2 --steps 4 --device {device} {flags}"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def run_ranks(flags, folders):
    """A rank in each folder, as on machines that share no disk. Returns each one's exit code, stdout and stderr."""
    command = [sys.executable, "-m", "gpulab.workbook.train_parts", "--device", "cpu", *shlex.split(flags)]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(len(folders))}
    job |= {"LOCAL_RANK": "0", "OMP_NUM_THREADS": "1", **LOOPBACK}
    job |= {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, folder in enumerate(folders):
            env = os.environ | job | {"RANK": str(rank)}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            ranks.append(stack.enter_context(subprocess.Popen(command, cwd=folder, env=env, **pipes)))
            stack.callback(ranks[-1].kill)
        printed = [rank.communicate(timeout=300) for rank in ranks]
        return [(rank.returncode, *texts) for rank, texts in zip(ranks, printed, strict=True)]
