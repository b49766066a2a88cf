import shutil
from pathlib import Path

import meshio
import numpy as np
import pytest
import torch

from gpulab.workbook.training import predict
from gpulab.workbook.training.checkpoints import save_checkpoint
from tests.workbook.training.cases import run, write_case, write_grid

# The code of format version 1 wrote this with `--nodes 100 --hidden 8 --layers 1 --steps 3`,
# and gave these losses with `--steps 8`.
VERSION_1 = Path(__file__).with_name("checkpoint_version_1.pt")
LOSSES_OF_VERSION_1 = [0.72612065, 0.71613818, 0.71095401, 0.70766377, 0.70477831, 0.70200336, 0.69942725, 0.69705850]
# That of version 2 wrote this on `write_grid` with these flags and `--steps 3`, and predicted these first four values.
VERSION_2 = Path(__file__).with_name("checkpoint_version_2.pt")
FLAGS_OF_VERSION_2 = "--mesh grid.vtu --targets p --inputs inlet --hidden 4 --layers 1"
PREDICTION_OF_VERSION_2 = [4.70508389, 4.69540644, 4.68924953, 4.68266679]
LOSSES_OF_VERSION_2 = [1.28309524, 1.27878046, 1.27425575, 1.26948953, 1.26463914, 1.25974715]  # with `--steps 6`


def test_a_resumed_run_equals_an_uninterrupted_one_though_its_files_were_renamed(cases):
    flags = "--targets p U --inputs inlet --train-on-all"
    run(f"--mesh a.vtu b.vtu c.vtu {flags} --steps 7 --learning-rate 0.01 --checkpoint whole.pt")
    run(f"--mesh a.vtu b.vtu c.vtu {flags} --steps 2 --learning-rate 0.01")
    Path("moved").mkdir()
    for old, new in zip("abc", "zxy", strict=True):
        Path(f"{old}.vtu").rename(f"moved/{new}.vtu")
    run(f"--mesh moved/x.vtu moved/y.vtu moved/z.vtu {flags} --steps 7")
    whole, resumed = torch.load("whole.pt"), torch.load("run.pt")
    assert resumed["version"] == 3 and resumed["losses"] == pytest.approx(whole["losses"], rel=1e-6)
    torch.testing.assert_close(resumed["model"], whole["model"])


OTHER_RUNS = {
    "--mesh points.vtu b.vtu c.vtu": "not trained on points.vtu",
    "--mesh edges.vtu b.vtu c.vtu": "not trained on edges.vtu",
    "--mesh target.vtu b.vtu c.vtu": "not trained on target.vtu",
    "--mesh input.vtu b.vtu c.vtu": "not trained on input.vtu",
    "--mesh a.vtu c.vtu": "also trained on b.vtu",
    "--mesh a.vtu b.vtu": "also trained on b.vtu",
    "--mesh a.vtu a.vtu b.vtu c.vtu": "some are copies",
    "--train-on-all": "not trained on c.vtu",
    "--targets U": r"targets = \['p'\], not \['U'\]",
    "--inputs U": r"inputs = \['inlet'\], not \['U'\]",
    "--hidden 4": "hidden = 8, not 4",
}


@pytest.mark.parametrize("change", OTHER_RUNS)
def test_another_run_is_refused(cases, change):
    fields = cases["a"][1]
    write_case("target.vtu", 0, speed=8.0, p=fields["p"] + 1e-3)
    write_case("input.vtu", 0, speed=8.0, inlet=2 * fields["inlet"])
    mesh = meshio.read("a.vtu")
    meshio.Mesh(mesh.points * [1, 2, 1], mesh.cells, point_data=mesh.point_data).write("points.vtu")
    meshio.Mesh(mesh.points, [("triangle", 79 - mesh.cells[0].data)], point_data=mesh.point_data).write("edges.vtu")
    flags = "--mesh a.vtu b.vtu c.vtu --targets p --inputs inlet"
    run(f"{flags} --steps 1")
    with pytest.raises(SystemExit, match=OTHER_RUNS[change]):
        run(f"{flags} {change}")


def test_the_built_in_flow_resumes_only_on_its_own_mesh(cases):
    write_case("first.vtu", 0, nodes=100)
    write_case("second.vtu", 1, nodes=100)
    run("--mesh first.vtu")
    for flags in ("--mesh second.vtu", "--nodes 100"):
        with pytest.raises(SystemExit, match="was not trained on"):
            run(flags)
    Path("first.vtu").rename("renamed.vtu")
    run("--mesh renamed.vtu --steps 5")
    assert len(torch.load("run.pt")["losses"]) == 5


def test_a_checkpoint_of_version_1_continues_as_it_did_there(cases, capsys):
    shutil.copy(VERSION_1, "run.pt")
    assert torch.load("run.pt")["version"] == 1
    with pytest.raises(SystemExit, match="fits the built-in flow"):
        run("--layers 1 --mesh a.vtu --targets U")
    with pytest.raises(SystemExit, match="nodes = 100, not 80"):
        run("--layers 1 --mesh a.vtu")
    run("--layers 1 --nodes 100 --steps 6")
    assert "only the node count is checked" in capsys.readouterr().err
    run("--layers 1 --nodes 100 --steps 8")
    state = torch.load("run.pt")
    assert state["version"] == 3 and state["losses"] == pytest.approx(LOSSES_OF_VERSION_1, rel=1e-5)


def test_a_checkpoint_of_version_2_predicts_and_continues_as_it_did_there(cases):
    shutil.copy(VERSION_2, "run.pt")
    write_grid("grid.vtu")
    assert torch.load("run.pt")["version"] == 2
    assert predict("run.pt", "grid.vtu")["p"][:4, 0].tolist() == pytest.approx(PREDICTION_OF_VERSION_2, rel=1e-6)
    run(f"{FLAGS_OF_VERSION_2} --steps 6")
    state = torch.load("run.pt")
    assert state["version"] == 3 and state["losses"] == pytest.approx(LOSSES_OF_VERSION_2, rel=1e-5)
    assert state["ranges"]["position"].tolist() == [[0, 0], [7, 7]]


def test_labels_on_cells_are_averaged_so_a_thin_layer_stays(cases):
    x = write_grid("grid.vtu")
    mesh = meshio.read("grid.vtu")
    labels = np.where(x[mesh.cells[0].data[:, 0]] == 3, 4, 2)  # one column of cells
    meshio.Mesh(mesh.points, mesh.cells, {"p": x}, {"material": [labels]}).write("labels.vtu")
    write_grid("means.vtu", material=np.where((x == 3) | (x == 4), 3.0, 2.0))
    flags = "--targets p --inputs material --layers 1"
    run(f"--mesh means.vtu {flags} --steps 1")
    assert torch.equal(predict("run.pt", "labels.vtu")["p"], predict("run.pt", "means.vtu")["p"])
    run(f"--mesh labels.vtu {flags} --steps 2")
    assert len(torch.load("run.pt")["losses"]) == 2


def test_checkpoints_that_do_not_fit_are_refused(cases):
    path = Path("run.pt")
    for state, message in (({"settings": {"layers": 2}}, "trained with"), ({"version": 4}, "format version 4")):
        save_checkpoint(path, {"losses": [], **state})
        with pytest.raises(SystemExit, match=message):
            run("--nodes 100 --layers 3")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(SystemExit, match="run.pt is damaged"):
        run("")


def test_a_fresh_run_gives_the_losses_in_version_1_whatever_its_shares_and_memory(cases):
    run("--layers 1 --nodes 100 --shares 2 --low-memory --save-every 3 --timeout 60")
    assert torch.load("run.pt")["losses"] == pytest.approx(LOSSES_OF_VERSION_1[:4], rel=1e-5)
