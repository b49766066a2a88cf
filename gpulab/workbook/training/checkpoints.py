"""Write checkpoints, read them, and refuse one that belongs to another run. docs/training.md has the format."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.utils.serialization import config as serialization

from gpulab.saving import checksum, writing

FORMAT, VERSION = "gpulab-checkpoint", 3
REMEDY = "Repeat its flags and files, or name another --checkpoint to start afresh."
State = dict[str, Any]


def save_checkpoint(path: Path, state: State) -> None:
    with writing(path) as draft, draft.open("wb") as file, serialization.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
        torch.save({"format": FORMAT, "version": VERSION, **state}, file)


class CheckpointFile:
    """A run's checkpoint. It replaces only what the run itself read or wrote, and so never another run's work."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.known_checksum: str | None = None

    def read(self) -> State | None:
        if not self.path.exists():
            return None
        state = read_checkpoint(self.path)
        self.known_checksum = checksum(self.path)
        return state

    def save(self, state: State) -> None:
        if checksum(self.path) not in (None, self.known_checksum):
            raise ValueError(
                f"something else wrote {self.path} during this run, so it is left as it is. "
                "Give each run a --checkpoint of its own."
            )
        save_checkpoint(self.path, state)
        self.known_checksum = checksum(self.path)


def verified_copy(path: Path) -> io.BytesIO:
    """torch saves a zip archive with a checksum for each member, but checks none when it loads. zipfile does.

    torch gets a new archive of the checked members, since it heeds bits of the headers that zipfile ignores.
    """
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as stored, zipfile.ZipFile(copy, "w") as fresh:
        for member in stored.infolist():
            fresh.writestr(member.filename, stored.read(member))
    copy.seek(0)
    return copy


def read_checkpoint(path: Path) -> State:
    """Each version only added keys, so all are read alike."""
    try:
        state = torch.load(verified_copy(path), map_location="cpu", weights_only=True)
    except FileNotFoundError as error:
        raise ValueError(f"Cannot read {path}: there is no such file in {path.parent.resolve()}") from error
    except (IsADirectoryError, PermissionError) as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}") from error
    except Exception as error:
        cause = "its checksum fails" if "CRC" in str(error) else "it cannot be unpacked"
        raise ValueError(
            f"{path} is damaged, or is no checkpoint ({cause}). Restore it from a copy, or name another file."
        ) from error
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
