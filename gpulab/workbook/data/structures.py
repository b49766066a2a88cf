"""Molecules and crystals: the published benchmark's four, OpenMM's own, and the reader's."""

import importlib.resources
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from gpulab.saving import checksum
from gpulab.workbook.data.files import FileName, data_folder, loaded
from gpulab.workbook.data.precision import as_coordinates, check_dtype

if TYPE_CHECKING:
    from ase import Atoms

SOURCE = (
    "https://raw.githubusercontent.com/torchmd/torchmd-net/833c07708e7d507fc33bdcd835ed083a321cc651/benchmarks/systems/"
)
PUBLISHED = {
    "ALA2": ("alanine_dipeptide.pdb", "2e43eb21272152b3a6ed674816f79ad4a838d55c36c2562ba766d842a104d082"),
    "CLN": ("chignolin.pdb", "adb367dcf92cbeea37593c8844258f0926d268cd06a0a5648aa75a3d0eb60059"),
    "DHFR": ("dhfr.pdb", "a76e7ec4043e1fe9322cf67a715ff4c7f33edfb215bea7fd1593e601cc66e24f"),
    "FC9": ("factorIX.pdb", "819ab88ee69d5014b934f5b3cb308eca792f2bf932dab5e7b39254a2a7c94e6d"),
}


class Structure(NamedTuple):
    numbers: torch.Tensor  # (N,) atomic numbers
    positions: torch.Tensor  # (N, 3) in Angstrom
    cell: torch.Tensor | None = None  # (3, 3), lattice vectors in rows
    pbc: tuple[bool, ...] | None = None

    def to(self, device: torch.device | str) -> "Structure":
        cell = None if self.cell is None else self.cell.to(device)
        return Structure(self.numbers.to(device), self.positions.to(device), cell, self.pbc)

    def repeat(self, copies: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Atomic numbers, positions and batch vector of a batch of copies."""
        batch = torch.arange(copies, device=self.numbers.device).repeat_interleave(len(self.numbers))
        return self.numbers.repeat(copies), self.positions.repeat(copies, 1), batch


def as_structure(atoms: "Atoms", dtype: torch.dtype) -> Structure:
    if len(atoms) == 0:
        raise ValueError("it holds no atoms")
    if not np.isfinite(atoms.positions).all():
        raise ValueError(f"atom {np.isfinite(atoms.positions).all(1).argmin()} is not finite")
    if not np.isfinite(atoms.cell.array).all():
        raise ValueError("its cell is not finite")
    structure = Structure(torch.tensor(atoms.numbers, dtype=torch.int64), as_coordinates(atoms.positions, dtype))
    if not atoms.pbc.any() or not atoms.cell.array.any():
        return structure
    return structure._replace(cell=as_coordinates(atoms.cell.array, dtype), pbc=tuple(atoms.pbc.tolist()))


def read_structure(name: FileName, dtype: torch.dtype = torch.float32) -> Structure:
    """The first model or frame of a PDB, CIF, XYZ, GRO, POSCAR or ASE trajectory file."""
    from gpulab.workbook.data.atoms import cif, gro, pdb, poscar, traj, xyz  # they import ASE, which is slow

    check_dtype(dtype)
    loaders = {
        ".pdb": pdb.load_pdb,
        ".ent": pdb.load_pdb,
        ".cif": cif.load_cif,
        ".mmcif": cif.load_cif,
        ".xyz": xyz.load_xyz,
        ".extxyz": xyz.load_xyz,
        ".gro": gro.load_gro,
        ".vasp": poscar.load_poscar,
        ".poscar": poscar.load_poscar,
        "POSCAR": poscar.load_poscar,
        "CONTCAR": poscar.load_poscar,
        ".traj": traj.load_traj,
    }
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.simplefilter("always", UserWarning)
        with loaded(name, loaders) as atoms:
            structure = as_structure(atoms, dtype)
    for warning in caught:  # again, with the file's name and the caller's line
        warnings.warn(f"{name}: {warning.message}", stacklevel=2)
    return structure


def bundled_structure(name: str) -> Structure:
    """A structure that OpenMM ships: `test` (a protein in water), `tip3p` (water), or a membrane such as `POPC`."""
    return read_structure(str(importlib.resources.files("openmm") / "app" / "data" / f"{name}.pdb"))


def benchmark_molecules() -> dict[str, Structure]:
    """ALA2, CLN, DHFR and FC9 if all four are there. If not, pieces of OpenMM's solvated protein of the same sizes."""
    paths = {name: data_folder() / "molecules" / file for name, (file, _) in PUBLISHED.items()}
    if all(path.exists() for path in paths.values()):
        return {name: Structure(*read_structure(path)[:2]) for name, path in paths.items()}
    if os.environ.get("GPULAB_DATA"):
        warnings.warn(
            f"GPULAB_DATA lacks {next(p for p in paths.values() if not p.exists())}: using OpenMM's structures",
            stacklevel=2,
        )
    numbers, positions, *_ = bundled_structure("test")
    from_middle = (positions - positions.mean(0)).norm(dim=1).argsort()
    pieces = {size: from_middle[:size].sort().values for size in (22, 166, 2489, 5807)}
    return {f"piece-{size}": Structure(numbers[atoms], positions[atoms]) for size, atoms in pieces.items()}


def fetch_molecules(folder: Path, source: str = SOURCE) -> list[Path]:
    """Download the four molecules. A file appears only once it is whole and matches its checksum."""
    import pooch

    if not source.startswith(("http://", "https://")):
        raise ValueError(f"the source must be an http or https URL, got {source!r}. For a folder, set GPULAB_DATA")
    paths, source = [], source.rstrip("/") + "/"
    for file, digest in PUBLISHED.values():
        path = folder / "molecules" / file
        if os.path.lexists(path) and checksum(path) != digest:  # the download would replace it
            raise ValueError(f"{path} is not the published file. Move it away, or set GPULAB_DATA to another folder.")
        try:
            paths.append(Path(pooch.retrieve(source + file, f"sha256:{digest}", file, path.parent)))
        except (OSError, ValueError) as error:
            raise ValueError(f"{file} was not fetched, so try again: {error}") from error
    return paths
