import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from gpulab.workbook import train_parts
from gpulab.workbook.training.flags import make_parser
from tests.workbook.training.cases import run, run_ranks, write_case

CAUSES = {
    "--mesh a.vtu --targets rho": "a.vtu.*rho.*inlet",
    "--mesh a.vtu gone.vtu --targets p": "gone.vtu",
    "--mesh a.vtu cube.vtu --targets p": "cube.vtu is 3-D, and a.vtu is 2-D",
    "--mesh a.vtu odd.vtu --targets U": "components of U is 2 in odd.vtu, and 3 in a.vtu",
    "--mesh odd.vtu a.vtu --targets p": "p in odd.vtu is NaN or infinite at 1 of 80 nodes",
    "--mesh a.vtu odd.vtu --targets inlet --inputs p": "p in odd.vtu is NaN",
    "--mesh a.vtu --targets p U --inputs p": "p is named twice",
    "--mesh a.vtu b.vtu copy.vtu --targets p": "copy.vtu cannot be held out: it has the same data as a.vtu",
    "--mesh a.vtu --held-out a.vtu --targets p": "leaves no mesh to train on",
    "--targets p": "--targets needs --mesh",
    "--mesh a.vtu b.vtu": "several files needs --targets",
    "--mesh a.vtu --inputs p": "--inputs needs --targets",
    "--mesh a.vtu --held-out b.vtu": "--held-out needs --targets",
    "--mesh a.vtu --prediction out.vtu": "--prediction needs --targets",
    "--mesh a.vtu b.vtu --targets p --prediction b.vtu": "would overwrite b.vtu",
    "--mesh a.vtu --targets p --prediction link.vtu": "would overwrite a.vtu",
    "--mesh a.vtu --held-out b.vtu --targets p --prediction b.vtu": "would overwrite b.vtu",
    "--mesh a.vtu --targets p --prediction c.vtu": "c.vtu exists, and is not an earlier prediction",
    "--mesh a.vtu --targets p --checkpoint a.vtu": "would overwrite a.vtu",
    "--mesh a.vtu --targets p --checkpoint out.vtu --prediction out.vtu": "would overwrite out.vtu",
    "--mesh a.vtu --targets p --prediction out.csv": "must end in .vtu",
    "--mesh a.vtu --targets p --prediction b.vtu/out.vtu": "Cannot write in b.vtu",
    "--checkpoint b.vtu/run.pt": "Cannot write in b.vtu",
    "--shares 1 2": "a number for each of the 1 ranks",
    "--shares 0": "shares must be positive",
}


@pytest.mark.parametrize("flags", CAUSES)
def test_bad_input_is_refused_before_anything_is_written(cases, flags):
    write_case("cube.vtu", 0, dimensions=3)
    write_case("odd.vtu", 0, U=np.ones((80, 2)), p=np.r_[np.nan, np.ones(79)])
    shutil.copy("a.vtu", "copy.vtu")
    Path("link.vtu").symlink_to("a.vtu")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    with pytest.raises(SystemExit, match=CAUSES[flags]):
        run(flags)
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


@pytest.mark.parametrize("cause", ["b.vtu", "rank 1 read other data"])
def test_one_ranks_bad_file_ends_all_with_one_line(cases, cause):
    Path("other").mkdir()
    shutil.copy("a.vtu", "other")
    if cause != "b.vtu":
        shutil.copy("c.vtu", "other/b.vtu")
    for code, _, errors in run_ranks("--checkpoint run.pt --mesh a.vtu b.vtu --targets p", [".", "other"]):
        assert code == 1 and "Traceback" not in errors
        assert [cause in line for line in errors.splitlines() if line.startswith("train_parts: error:")] == [True]


def test_a_run_that_diverges_keeps_its_last_good_checkpoint(cases):
    run("--mesh a.vtu --targets p")
    with pytest.raises(SystemExit, match="the loss is (nan|inf) at step 6"):
        run("--mesh a.vtu --targets p --steps 9 --learning-rate 1e30")
    assert len(torch.load("run.pt")["losses"]) == 4


def test_a_refusal_lets_go_of_the_parallel_model(cases, monkeypatch):
    """If the error kept it beyond the process group, its destructor could wait for ever for a thread of gloo."""
    wrap, references = train_parts.DistributedDataParallel, []

    def wrap_and_watch(model):
        parallel = wrap(model)
        references.append(weakref.ref(parallel))
        return parallel

    monkeypatch.setattr(train_parts, "DistributedDataParallel", wrap_and_watch)
    with pytest.raises(SystemExit) as refusal:
        run("--mesh a.vtu --targets p --learning-rate 1e30")
    assert "the loss is" in str(refusal.value) and references[0]() is None


@pytest.mark.parametrize("flags", ["--nodes 50", "--mesh a.vtu"])
def test_without_targets_it_says_that_it_fits_the_built_in_flow(cases, capsys, flags):
    run(flags)
    assert capsys.readouterr().err.startswith("No --targets: fitting the built-in flow")
    with pytest.raises(SystemExit):
        run("--help")
    assert "Without --targets it fits the built-in flow" in capsys.readouterr().out


@pytest.mark.parametrize("name, ranks, gpu", [("cuda", 3, 2), ("cuda:1", 1, 1), ("cuda:0", 1, 0)])
def test_a_rank_takes_the_named_gpu_or_else_its_own_and_shares_it_with_none(monkeypatch, name, ranks, gpu):
    made_current = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", made_current.append)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda backend, **options: None)
    options = make_parser().parse_args(["--checkpoint", "run.pt", "--device", name])
    monkeypatch.setenv("LOCAL_RANK", str(ranks - 1))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert [train_parts.join_ranks(options)] == made_current == [torch.device("cuda", gpu)]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks + 1))
    with pytest.raises(ValueError, match=f"each rank needs a GPU, and {name} has {ranks}"):
        train_parts.join_ranks(options)
