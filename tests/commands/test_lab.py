"""It adds what is missing, updates what the reader has not changed, and never replaces or deletes an edit."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import pytest

from gpulab.commands import lab
from gpulab.commands.cli import main
from tests.helpers import ROOT

LESSON, PAGE, RESULT = "notebooks/00_start_here.ipynb", "docs/api.md", "data/results/cpu.json"
FIRST = {LESSON: "lesson 1", PAGE: "page 1", RESULT: "result 1", "notebooks/dropped.ipynb": "dropped"}
SECOND = {LESSON: "lesson 2", PAGE: "page 2", RESULT: "result 2", "notebooks/new.ipynb": "new"}
THIRD = {name: f"third {text}" for name, text in SECOND.items()}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != lab.RECORD]
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


@pytest.fixture
def book(tmp_path):
    return tmp_path / "book"


@pytest.fixture
def run_lab(book, tmp_path_factory, monkeypatch, capsys):
    """Runs the command as a version that ships these files. Returns what it printed."""

    def run(files):
        monkeypatch.setattr(lab, "BUNDLE", tmp_path_factory.mktemp("version"))
        write(lab.BUNDLE, files)
        assert main(["lab", str(book), "--no-open"]) == 0
        return capsys.readouterr().out

    return run


def test_the_real_workbook_is_copied_and_an_edit_is_kept(book, capsys):
    assert main(["lab", str(book), "--no-open"]) == 0
    lessons = list(ROOT.glob("notebooks/*.ipynb"))
    assert lessons and all((book / "notebooks" / path.name).read_bytes() == path.read_bytes() for path in lessons)
    (book / LESSON).write_text("mine")
    (book / PAGE).unlink()
    assert main(["lab", str(book), "--no-open"]) == 0
    assert (book / LESSON).read_text() == "mine" and (book / PAGE).exists()
    assert f"your work:\n  {LESSON}\n" in capsys.readouterr().out


def test_upgrades_renew_only_what_is_unchanged_and_delete_nothing(book, run_lab):
    run_lab(FIRST)
    write(book, mine := {LESSON: "solved", RESULT: "my benchmark", "data/results/mine.json": "{}"})
    printed = run_lab(SECOND)
    assert contents(book) == FIRST | SECOND | mine
    assert "added: 1, updated: 1" in printed and f"  {RESULT}, {LESSON}\n" in printed
    run_lab(THIRD)
    assert contents(book) == FIRST | THIRD | mine


def test_a_second_run_changes_nothing(book, run_lab):
    run_lab(FIRST)
    record = (book / lab.RECORD).read_bytes()
    printed = run_lab(FIRST)
    assert contents(book) == FIRST and (book / lab.RECORD).read_bytes() == record
    assert "added: 0, updated: 0" in printed and "kept" not in printed


def test_a_file_that_the_reader_filled_from_another_is_an_edit(book, run_lab):
    run_lab(FIRST)
    write(book, mine := {LESSON: FIRST["notebooks/dropped.ipynb"]})
    run_lab(SECOND)
    assert contents(book) == FIRST | SECOND | mine


@pytest.mark.parametrize("record", [None, b"", b"\xff\x00 damaged", b"0123abc"])
def test_without_a_record_what_differs_is_kept_and_the_way_to_a_fresh_copy_works(book, run_lab, record):
    write(book, before := FIRST | {PAGE: SECOND[PAGE]})
    if record is not None:
        (book / lab.RECORD).write_bytes(record)
    printed = run_lab(SECOND)
    assert contents(book) == SECOND | before
    assert "rename it and run this again" in printed and "gpulab lab NEW_FOLDER" in printed
    (book / LESSON).rename(book / "old.ipynb")
    run_lab(SECOND)
    assert (book / LESSON).read_text() == SECOND[LESSON]
    run_lab(THIRD)  # the page was never copied, but was found to be the same as ours
    assert contents(book) == FIRST | THIRD | {RESULT: FIRST[RESULT], "old.ipynb": FIRST[LESSON]}


def test_links_and_folders_are_left_alone(book, run_lab, tmp_path):
    run_lab(FIRST)
    (book / PAGE).rename(elsewhere := tmp_path / "api.md")
    (book / PAGE).symlink_to(elsewhere)
    (book / "notebooks/new.ipynb").symlink_to(tmp_path / "nowhere")
    (book / RESULT).unlink()
    (book / RESULT).mkdir()
    assert f"  {RESULT}, {PAGE}, notebooks/new.ipynb\n" in run_lab(SECOND)
    assert (book / PAGE).is_symlink() and elsewhere.read_text() == FIRST[PAGE] and not (tmp_path / "nowhere").exists()


@pytest.mark.parametrize("finished", range(4))
def test_a_later_version_completes_an_interrupted_upgrade(book, run_lab, monkeypatch, finished):
    run_lab(FIRST)
    allowed = list(range(finished))

    def interrupt(descriptor):
        if not allowed:
            raise KeyboardInterrupt
        allowed.pop()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", interrupt)
        run_lab(SECOND)
    assert contents(book).items() <= FIRST.items() | SECOND.items()
    assert "kept" not in run_lab(THIRD) and contents(book) == FIRST | THIRD


def test_several_upgrades_at_once(book, run_lab, tmp_path, monkeypatch):
    run_lab(FIRST)
    write(book, mine := {LESSON: "solved"})
    write(tmp_path / "second", SECOND)
    monkeypatch.setattr(lab, "BUNDLE", tmp_path / "second")
    with ThreadPoolExecutor(8) as pool:
        assert [kept for _, _, kept in pool.map(lab.copy_workbook, [book] * 8)] == [[Path(LESSON)]] * 8
    assert contents(book) == FIRST | SECOND | mine
    run_lab(THIRD)
    assert contents(book) == FIRST | THIRD | mine


def test_a_checkout_is_not_changed(book, run_lab):
    write(book, before := FIRST | {"gpulab/bundle.py": ""})
    run_lab(SECOND)
    assert contents(book) == before and not (book / lab.RECORD).exists()


def test_an_edit_that_was_copied_from_a_checkout_is_kept(book, run_lab):
    """`make lab` opens the checkout itself, so its lessons may hold answers of which the copy is the only trace."""
    run_lab(FIRST | {LESSON: "solved", "gpulab/bundle.py": ""})
    run_lab(SECOND)
    assert (book / LESSON).read_text() == "solved"


def test_a_released_file_is_updated_in_a_folder_without_a_record(book, run_lab, monkeypatch, tmp_path):
    assert all(re.fullmatch(r"[0-9a-f]{64}  \S+", line) for line in lab.RELEASED.read_text().splitlines())
    monkeypatch.setattr(lab, "RELEASED", tmp_path / "released")
    lab.RELEASED.write_text("".join(f"{sha256(text.encode()).hexdigest()}  {name}\n" for name, text in FIRST.items()))
    write(book, FIRST | (mine := {LESSON: "solved"}))
    run_lab(SECOND)
    assert contents(book) == FIRST | SECOND | mine
