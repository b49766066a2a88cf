import os
import socket
import subprocess
import sys

import psutil
import pytest
import torch

from gpulab.models import MeshGraphNet
from gpulab.workbook.data.flow import cylinder_flow
from gpulab.workbook.data.geometry import Mesh, cylinder_mesh
from gpulab.workbook.data.partition import assign_owners, with_halo
from tests.helpers import ROOT, own_lines


def test_the_flow_is_the_textbook_one():
    points = torch.tensor([[-1.0, 0], [0, 1], [0, 2], [1e4, 0]])
    target = cylinder_flow(Mesh(points, torch.tensor([[0], [1]]))).target
    torch.testing.assert_close(target, torch.tensor([[0, 0, 1], [2, 0, -3], [1.25, 0, -0.5625], [1, 0, 0]]))


def test_a_halo_is_exact_at_the_models_depth_and_no_less():
    mesh = cylinder_mesh(400)
    flow, owners, model = (
        cylinder_flow(mesh),
        assign_owners(mesh.points, [1, 2, 5]),
        MeshGraphNet(6, 3, 3, hidden=32, layers=3),  # wide enough that no layer's ReLUs are all off
    )
    torch.testing.assert_close(owners.bincount() / len(owners), torch.tensor([1, 2, 5]) / 8, atol=0.01, rtol=0)
    flow = flow._replace(nodes=flow.nodes.double(), edges=flow.edges.double())
    whole = model.double()(*flow[:3])
    for depth in (2, 3):
        part = with_halo(mesh.edge_index, owners == 1, depth)
        output = model(flow.nodes[part.nodes], flow.edges[part.edges], part.edge_index)
        assert torch.allclose(output[part.owned], whole[owners == 1], rtol=0, atol=1e-13) == (depth == 3)


def start_two_ranks(checkpoint, device, steps):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    script = "-m gpulab.workbook.train_parts --nodes 300 --hidden 8 --layers 3 --shares 1 3"
    script += f" --save-every 2 --device {device.type}"
    command = [sys.executable, *launcher.split(), *script.split(), "--steps", str(steps), "--checkpoint", checkpoint]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | loopback, stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_two_ranks_equal_one_process_and_resume_after_one_dies(tmp_path, device):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    path = tmp_path / "run.pt"
    with start_two_ranks(path, device, 10**5) as job:
        try:
            assert next(own_lines(job.stdout)).startswith("step 2:")
            psutil.Process(job.pid).children()[-1].kill()
            job.communicate(timeout=120)
        finally:
            job.terminate()
    assert job.returncode != 0
    steps = len(torch.load(path)["losses"]) + 2
    with start_two_ranks(path, device, steps) as job:
        printed = job.communicate(timeout=200)[0].splitlines()
        assert next(own_lines(printed)).startswith(f"step {steps}:") and job.returncode == 0

    torch.manual_seed(0)
    model, flow, losses = MeshGraphNet(6, 3, 3, hidden=8, layers=3), cylinder_flow(cylinder_mesh(300)), []
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(*flow[:3]), flow.target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    state = torch.load(path, map_location="cpu")
    assert state["losses"] == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(
        state["gradients"], {name: p.grad for name, p in model.named_parameters()}, rtol=1e-3, atol=1e-5
    )
