"""Write checkpoints, read them, and refuse one that belongs to another run. docs/training.md has the format."""

import os
from pathlib import Path
from typing import Any

import torch

FORMAT, VERSION = "gpulab-checkpoint", 2
REMEDY = "Repeat its flags and files, or name another --checkpoint to start afresh."
State = dict[str, Any]


def save_checkpoint(path: Path, state: State) -> None:
    """Write beside it, then rename: a job that dies halfway leaves the last checkpoint whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".draft")
    with draft.open("wb") as file:
        torch.save({"format": FORMAT, "version": VERSION, **state}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def read_checkpoint(path: Path) -> State:
    """Version 2 only added keys, so both versions are read alike."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError as error:
        raise ValueError(f"Cannot read {path}: there is no such file in {path.parent.resolve()}") from error
    except (IsADirectoryError, PermissionError) as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}") from error
    except Exception as error:
        raise ValueError(f"{path} is damaged, or is no checkpoint ({type(error).__name__})") from error
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise ValueError(f"{path} is not a checkpoint of this script")
    if state["version"] > VERSION:
        raise ValueError(f"{path} has format version {state['version']}, and this gpulab reads up to {VERSION}")
    return state


def check_settings(path: Path, state: State, settings: dict[str, Any]) -> None:
    stored = state["settings"]
    if ("targets" in stored) != ("targets" in settings):
        learned = f"learns {', '.join(stored['targets'])}" if "targets" in stored else "fits the built-in flow"
        raise ValueError(f"{path} {learned}, and this run does not. {REMEDY}")
    for name in stored | settings:
        if stored.get(name) != settings.get(name):
            raise ValueError(f"{path} was trained with {name} = {stored.get(name)}, not {settings.get(name)}. {REMEDY}")


def load_checkpoint(path: Path, settings: dict[str, Any]) -> State:
    """Read a checkpoint that was trained with `settings`."""
    state = read_checkpoint(path)
    check_settings(path, state, settings)
    return state


def order_of_meshes(path: Path, state: State, meshes: list[dict[str, str]]) -> list[int]:
    """Where each of the checkpoint's meshes is among `meshes`. Renaming files changes the order of `*.vtu`."""
    unmatched: dict[str, list[int]] = {mesh["fingerprint"]: [] for mesh in state["meshes"]}
    for place, mesh in enumerate(meshes):
        if mesh["fingerprint"] not in unmatched:
            raise ValueError(
                f"{path} was not trained on {mesh['file']}: its points, edges or fields differ. "
                "Leave it out of --mesh, or name another --checkpoint to start afresh."
            )
        unmatched[mesh["fingerprint"]].append(place)
    order = []
    for mesh in state["meshes"]:
        if not unmatched[mesh["fingerprint"]]:
            raise ValueError(f"{path} was also trained on {mesh['file']}, which this run does not train on. {REMEDY}")
        order.append(unmatched[mesh["fingerprint"]].pop(0))
    if len(order) != len(meshes):
        raise ValueError(f"{path} was trained on {len(order)} of these {len(meshes)}: some are copies. {REMEDY}")
    return order
