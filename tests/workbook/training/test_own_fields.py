import re
import shutil
import weakref
from pathlib import Path

import meshio
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import Delaunay

from gpulab.models import MeshGraphNet
from gpulab.workbook.data.flow import Flow
from gpulab.workbook.data.geometry import Mesh
from gpulab.workbook.training import predict
from gpulab.workbook.training.normalization import Scale, Statistics
from gpulab.workbook.training.simulations import Simulation
from tests.helpers import ROOT, own_lines, rand
from tests.workbook.training.cases import run, run_ranks, write_case, write_grid

OWN = "--mesh a.vtu b.vtu c.vtu --targets p U"


def reported(printed):
    """Each target's RMS error, and that error in percent."""
    lines = re.findall(r"(\w+): RMS error (\S+) in the file's units, (\S+)%", printed)
    return {name: (float(error), float(percent)) for name, error, percent in lines}


def samples_by_hand(cases):
    """The model's features in NumPy, with the statistics of a and b."""
    tables, edges = {}, {}
    for name, (points, fields) in cases.items():
        tables[name] = np.c_[points, fields["inlet"], fields["p"], fields["U"]]
        starts, neighbors = Delaunay(points).vertex_neighbor_vertices
        edges[name] = np.stack([neighbors, np.repeat(np.arange(len(points)), np.diff(starts))]).astype(np.int64)
    vectors = {name: cases[name][0][source] - cases[name][0][end] for name, (source, end) in edges.items()}
    typical = np.quantile(np.linalg.norm(np.r_[vectors["a"], vectors["b"]], axis=1), 0.5, method="lower")
    training = np.r_[tables["a"], tables["b"]]
    mean, std = training.mean(0), training.std(0)
    samples = {}
    for name, table in tables.items():
        table = (table - mean) / np.where(std > 0, std, 1)
        lengths = np.linalg.norm(vectors[name], axis=1, keepdims=True)
        on_edges = np.c_[vectors[name] / lengths, np.log(lengths / typical)]
        around = [on_edges[edges[name][1] == node].mean(0) for node in range(len(table))]
        arrays = np.c_[table[:, :2], around, table[:, 2]], on_edges, edges[name], table[:, 3:]
        samples[name] = [torch.from_numpy(array) for array in arrays]
    return samples, mean[3:], std[3:]


def check_against_a_plain_loop(cases, steps, printed):
    samples, mean, std = samples_by_hand(cases)
    torch.manual_seed(0)
    model, losses = MeshGraphNet(6, 3, 4, hidden=8, layers=2).double(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for name in ("ab" * steps)[:steps]:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(*samples[name][:3]), samples[name][3])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    state = torch.load("run.pt", map_location="cpu")
    assert state["losses"] == pytest.approx(losses, rel=1e-4)
    gradients = {name: parameter.grad.float() for name, parameter in model.named_parameters()}
    torch.testing.assert_close(state["gradients"], gradients, rtol=1e-3, atol=1e-5)

    expected = model(*samples["c"][:3]).detach().numpy() * std + mean
    written = meshio.read("out.vtu")
    np.testing.assert_array_equal(written.points[:, :2], cases["c"][0])
    assert "Error on the held-out mesh c.vtu" in printed
    for name, values in {"p": expected[:, :1], "U": expected[:, 1:]}.items():
        truth = cases["c"][1][name]
        for kind, array in {"predicted": values, "true": truth, "error": values - truth}.items():
            np.testing.assert_allclose(written.point_data[f"{name}_{kind}"].reshape(90, -1), array, rtol=0, atol=2e-3)
        error = np.sqrt(((values - truth) ** 2).sum(1).mean())
        assert reported(printed)[name] == pytest.approx((error, 100 * error / np.sqrt(truth.var(0).sum())), rel=2e-3)


@pytest.mark.parametrize("flags", ["", "--low-memory"])
def test_one_rank_equals_a_plain_loop_and_resumes(cases, capsys, device, flags):
    run(f"{OWN} --inputs inlet --steps 3 {flags}", device.type)
    run(f"{OWN} --inputs inlet --steps 5 --prediction out.vtu {flags}", device.type)
    printed = capsys.readouterr()
    assert "Held out: c.vtu" in printed.err and "built-in" not in printed.err
    check_against_a_plain_loop(cases, 5, printed.out)
    pressure = predict("run.pt", "c.vtu", device=device)["p"]
    np.testing.assert_allclose(pressure.ravel(), meshio.read("out.vtu").point_data["p_predicted"].ravel(), rtol=1e-8)


def test_low_memory_gives_the_same_run_with_blocks_in_groups(cases, device):
    run(f"{OWN} --layers 6 --steps 2", device.type)
    run(f"{OWN} --layers 6 --steps 2 --low-memory --checkpoint low.pt", device.type)
    plain, low = torch.load("run.pt"), torch.load("low.pt")
    assert low["losses"] == pytest.approx(plain["losses"], rel=1e-4)
    torch.testing.assert_close(low["gradients"], plain["gradients"], rtol=1e-3, atol=1e-5)


def test_two_unequal_ranks_continue_one_and_equal_a_plain_loop(cases):
    run(f"{OWN} --inputs inlet --steps 1")
    Path("other").mkdir()
    for name in cases:
        shutil.copy(f"{name}.vtu", "other")
    flags = "--inputs inlet --hidden 8 --layers 2 --steps 4 --shares 1 3 --checkpoint run.pt --prediction out.vtu"
    first, second = run_ranks(f"{OWN} {flags}", [".", "other"])
    assert (first[0], second[0]) == (0, 0), first[2] + second[2]
    check_against_a_plain_loop(cases, 4, first[1])
    assert not any(own_lines(second[1].splitlines())) and len(list(Path("other").iterdir())) == 3


@pytest.mark.slow
@pytest.mark.parametrize("dimensions", [2, 3])
def test_it_learns_from_the_geometry_alone(cases, capsys, dimensions):
    for seed, name in enumerate(cases):
        write_case(f"{name}.vtu", seed, dimensions=dimensions, nodes=150)
    run(f"{OWN} --hidden 16 --layers 1 --steps 200 --save-every 200 --learning-rate 5e-3")
    errors = reported(capsys.readouterr().out)
    assert errors["p"][1] < 30 and errors["U"][1] < 30  # the mean alone would give 100
    assert not predict("run.pt", "c.vtu")["U"][:, 2].any()


@pytest.mark.parametrize(
    ("flags", "trained", "tested"),
    [
        ("--mesh a.vtu b.vtu c.vtu", "ab", "held-out mesh c.vtu"),
        ("--mesh b.vtu c.vtu --held-out a.vtu", "bc", "held-out mesh a.vtu"),
        ("--mesh a.vtu b.vtu c.vtu --held-out ./b.vtu", "ac", "held-out mesh b.vtu"),
        ("--mesh a.vtu b.vtu c.vtu --train-on-all", "abc", "training mesh c.vtu"),
        ("--mesh a.vtu", "a", "training mesh a.vtu"),
    ],
)
def test_the_statistics_are_those_of_the_training_meshes(cases, capsys, flags, trained, tested):
    run(f"{flags} --targets p U --inputs inlet")
    printed, state = capsys.readouterr(), torch.load("run.pt")
    assert tested in printed.out and ("No mesh is held out" in printed.err) == ("training" in tested)
    assert [mesh["file"] for mesh in state["meshes"]] == [f"{name}.vtu" for name in trained]
    for group, field in (("targets", "p"), ("targets", "U"), ("inputs", "inlet")):
        values = np.concatenate([cases[name][1][field] for name in trained])
        np.testing.assert_allclose(state["statistics"][group][field]["mean"], values.mean(0), rtol=1e-12)
        np.testing.assert_allclose(state["statistics"][group][field]["std"], values.std(0), rtol=1e-9)


def test_a_hundredfold_pressure_gives_a_hundredfold_prediction(cases):
    write_case("large.vtu", 0, speed=8.0, p=100 * cases["a"][1]["p"])
    run("--mesh a.vtu --targets p")
    run("--mesh large.vtu --targets p --checkpoint large.pt")
    small, large = predict("run.pt", "c.vtu")["p"], predict("large.pt", "c.vtu")["p"]
    torch.testing.assert_close(large, 100 * small, rtol=1e-8, atol=0)


def test_cell_data_trains_as_its_mean_at_each_point(cases):
    mesh = meshio.read("a.vtu")
    triangles = mesh.cells[0].data
    in_cells = 300 + 20 * mesh.points[triangles, 0].mean(1)
    at_points = np.array([in_cells[(triangles == point).any(1)].mean() for point in range(80)])
    meshio.Mesh(mesh.points, mesh.cells, cell_data={"T": [in_cells]}).write("cells.vtu")
    meshio.Mesh(mesh.points, mesh.cells, point_data={"T": at_points}).write("points.vtu")
    run("--mesh cells.vtu --targets T --prediction out.vtu")
    run("--mesh points.vtu --targets T --checkpoint points.pt")
    assert torch.load("run.pt")["losses"] == pytest.approx(torch.load("points.pt")["losses"], rel=1e-5)
    np.testing.assert_allclose(meshio.read("out.vtu").point_data["T_true"], at_points, rtol=1e-12)


def test_rounding_noise_in_one_component_is_not_learned(cases, capsys):
    velocity = write_case("clean.vtu", 0)[1]["U"]
    noise = np.random.default_rng(0).normal(size=(80, 3)) * [0, 0, 1e-8]
    write_case("noisy.vtu", 0, U=velocity + noise)
    run("--mesh clean.vtu --targets U --checkpoint clean.pt")
    capsys.readouterr()
    run("--mesh noisy.vtu --targets U")
    assert "not learned: U[2]" in capsys.readouterr().err
    assert torch.load("run.pt")["losses"] == pytest.approx(torch.load("clean.pt")["losses"], rel=1e-6)


@pytest.mark.parametrize("size", [1e-8, 1e-12])
def test_a_smooth_component_is_learned_however_small(cases, size):
    x = write_grid("grid.vtu")
    write_grid("species.vtu", Y=np.c_[x, size * x])
    run("--mesh species.vtu --targets Y --layers 1 --steps 60 --save-every 60 --learning-rate 0.01")
    error = predict("run.pt", "grid.vtu")["Y"][:, 1].numpy() - size * x
    assert np.sqrt(np.mean(error**2)) < 0.5 * np.std(size * x)  # its mean would give 1


@pytest.mark.parametrize("size", [0.1, 0.001])
def test_a_small_mesh_far_from_the_origin_trains_as_it_does_there(cases, size):
    write_grid("near.vtu", size=size)
    write_grid("far.vtu", size=size, corner=(500_000, 5_400_000))
    run("--mesh near.vtu --targets p --checkpoint near.pt")
    run("--mesh far.vtu --targets p --prediction out.vtu")
    expected = predict("near.pt", "near.vtu")["p"]
    torch.testing.assert_close(predict("run.pt", "far.vtu")["p"], expected, rtol=0, atol=1e-4 * size)
    np.testing.assert_array_equal(meshio.read("out.vtu").points, meshio.read("far.vtu").points)
    write_grid("beside.vtu", size=size, corner=(500_000, 5_400_000 + size))
    with pytest.raises(ValueError, match="far outside"):
        predict("run.pt", "beside.vtu")


def test_a_constant_target_is_predicted_as_that_constant(cases, capsys):
    mesh = meshio.read("a.vtu")
    meshio.Mesh(mesh.points, mesh.cells, cell_data={"T": [np.full(len(mesh.cells[0]), 293.15)]}).write("cells.vtu")
    run("--mesh cells.vtu --targets T")
    assert "T is the same everywhere" in capsys.readouterr().err
    np.testing.assert_allclose(predict("run.pt", "cells.vtu")["T"], np.full((80, 1), 293.15), rtol=1e-12)


@given(offset=st.sampled_from([0, 101325, -1e7]), spread=st.floats(1e-2, 1e4), noise=st.sampled_from([0, 1e-17]))
def test_float32_loses_nothing_to_an_offset_and_rounding_is_not_learned(offset, spread, noise):
    values = rand(50, 2, dtype=torch.float64) * torch.tensor([spread, noise]) + torch.tensor([offset, 0])
    scale = Scale.of([values[:20], values[20:]])
    normalized = scale.normalize(values).float()
    assert normalized.std(0, correction=0).tolist() == pytest.approx([1, 0], rel=1e-5)
    torch.testing.assert_close(scale.restore(normalized), values, rtol=0, atol=1e-6 * spread)


def test_two_nodes_in_one_place_give_finite_features():
    points = torch.tensor([[0.0, 0], [0, 0], [1, 0]], dtype=torch.float64)
    simulation = Simulation("twins", Mesh(points, torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])), {})
    nodes, edges = Statistics.of([simulation], [], []).features(simulation)
    assert nodes.isfinite().all() and edges[:, :2].tolist() == [[0, 0], [0, 0], [-1, 0], [1, 0]]


def test_the_meshes_visit_the_device_one_at_a_time(cases, monkeypatch):
    """A copy stands in for the move to a GPU. The last step's mesh lives until the next one has arrived."""
    copies, alive = [], []

    def to_device(flow, device):
        copy = Flow(*(tensor.clone() for tensor in flow))
        copies.append(weakref.ref(copy.nodes))
        alive.append(sum(reference() is not None for reference in copies))
        return copy

    monkeypatch.setattr(Flow, "to", to_device)
    for seed in range(3, 8):
        write_case(f"{seed}.vtu", seed)
    run("--mesh 3.vtu 4.vtu 5.vtu 6.vtu 7.vtu c.vtu --targets p --steps 10")
    assert max(alive) == 2


def test_a_finished_checkpoint_predicts_without_a_step(cases, capsys):
    run(f"{OWN} --steps 6")
    before, errors = Path("run.pt").read_bytes(), reported(capsys.readouterr().out)
    run(f"{OWN} --prediction results/out.vtu")
    assert Path("run.pt").read_bytes() == before and reported(capsys.readouterr().out) == errors
    assert "U_predicted" in meshio.read("results/out.vtu").point_data


def test_predict_refuses_what_does_not_fit(cases):
    run(f"{OWN} --inputs inlet")
    run("--nodes 50 --checkpoint built_in.pt")
    write_case("cube.vtu", 0, dimensions=3)
    write_case("wide.vtu", 0, inlet=np.ones((80, 3)))
    for checkpoint, file, output, cause in [
        ("run.pt", "cube.vtu", None, "cube.vtu is 3-D, and run.pt is 2-D"),
        ("run.pt", "wide.vtu", None, "components of inlet is 3 in wide.vtu, and 1 in run.pt"),
        ("run.pt", "c.vtu", "c.vtu", "would overwrite c.vtu"),
        ("run.pt", "c.vtu", "out.stl", r"\.vtu"),
        ("built_in.pt", "c.vtu", None, "fits the built-in flow"),
    ]:
        with pytest.raises(ValueError, match=cause):
            predict(checkpoint, file, output=output)


def test_the_manuals_example_runs_on_a_mesh_without_the_targets(cases):
    run(f"{OWN} --inputs inlet")
    mesh = meshio.read("c.vtu")
    meshio.Mesh(mesh.points, mesh.cells, point_data={"inlet": mesh.point_data["inlet"]}).write("new.vtu")
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)[1], names)
    written = meshio.read("new_predicted.vtu").point_data
    assert set(written) == {"p_predicted", "U_predicted"}
    np.testing.assert_array_equal(written["U_predicted"], names["fields"]["U"])
