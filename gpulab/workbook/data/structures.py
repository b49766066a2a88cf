"""Molecules and crystals: the published benchmark's four, OpenMM's own, and the reader's."""

import importlib.resources
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gpulab.workbook.data.files import FileName, data_folder, read_file

SOURCE = (
    "https://raw.githubusercontent.com/torchmd/torchmd-net/833c07708e7d507fc33bdcd835ed083a321cc651/benchmarks/systems/"
)
PUBLISHED = {
    "ALA2": ("alanine_dipeptide.pdb", "2e43eb21272152b3a6ed674816f79ad4a838d55c36c2562ba766d842a104d082"),
    "CLN": ("chignolin.pdb", "adb367dcf92cbeea37593c8844258f0926d268cd06a0a5648aa75a3d0eb60059"),
    "DHFR": ("dhfr.pdb", "a76e7ec4043e1fe9322cf67a715ff4c7f33edfb215bea7fd1593e601cc66e24f"),
    "FC9": ("factorIX.pdb", "819ab88ee69d5014b934f5b3cb308eca792f2bf932dab5e7b39254a2a7c94e6d"),
}
ORGANIC = ("H", "C", "N", "O", "S", "P")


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


def pdb_element(line: str, aligned: bool) -> str:
    """The element column is often missing or wrong (HO for a hydroxyl hydrogen), and a name like CA is
    carbon in a protein and calcium on its own. So the residue decides."""
    from ase.data import atomic_numbers

    name, residue = line[12:16].strip().upper(), line[17:21].strip().upper()
    letters, stated = re.sub("[^A-Z]", "", name), re.sub("[^A-Za-z]", "", line[76:78]).capitalize()
    ions = {"SOD": "Na", "POT": "K", "CLA": "Cl", "CAL": "Ca", "CES": "Cs", "LIT": "Li", "BAR": "Ba"}  # CHARMM's names
    alone = letters == re.sub("[^A-Z]", "", residue) or residue == "ION" or name.endswith(("+", "-"))
    if alone and letters in ions:
        return ions[letters]
    if stated in atomic_numbers and stated != "X":
        mistaken = not alone and stated in ("Ho", "He", "Hg", "Hf", "Hs") and name[:1] == "H"
        mistaken = mistaken and (
            line.startswith("ATOM") or stated != "Hg" or not aligned or len(name) == 4 or line[12] == " "
        )
        return "H" if mistaken else stated
    two = letters[:2].capitalize()
    # By the format, only a two-letter element starts a short name in column 13. Not all files keep to it.
    flush_left = aligned and line[12] != " " and len(name) < 4 and line.startswith("HETATM") and letters[:1] != "H"
    if two in atomic_numbers and (
        (alone and len(letters) == 2)
        or flush_left
        or letters == two.upper() in ("CL", "BR", "FE", "ZN", "MG", "MN", "SE", "SI")
    ):
        return two
    if letters[:1] == "D":
        return "H"
    if letters[:1] in (*ORGANIC, "F", "I", "B", "K"):
        return letters[0]
    raise ValueError(f"cannot tell the element of atom {name!r} in residue {residue!r}: fill in columns 77-78")


def load_pdb(path: Path) -> Any:
    """ASE reads the first model, once each atom's element is settled and one alternate location is left."""
    import ase.io

    lines = []
    locations: dict[str, str] = {}
    text = path.read_text()
    aligned = re.search(r"(?m)^(ATOM  |HETATM).{6} [CNOH]", text) is not None and not re.search(
        r"(?m)^(ATOM  |HETATM).{6}[CNO]  ", text
    )
    for line in text.splitlines():
        if line.startswith("END"):
            break
        if line.startswith("CRYST1"):
            lines.append(line)
        elif line.startswith(("ATOM", "HETATM")):
            if len(line) < 54:
                raise ValueError(f"an atom's line ends before its coordinates do: {line!r}")
            if line[16] == " " or locations.setdefault(line[21:27], line[16]) == line[16]:
                lines.append(
                    f"ATOM      1  X   UNK A   1    {line[30:54]}  1.00  0.00          {pdb_element(line, aligned):>2}"
                )
    path.write_text("\n".join(lines) + "\n")
    return ase.io.read(path, index=0, format="proteindatabank")


def load_mmcif(path: Path) -> Any:
    import gemmi
    from ase import Atoms

    structure = gemmi.read_structure(str(path), format=gemmi.CoorFormat.Mmcif)
    structure.remove_alternative_conformations()
    atoms = [site.atom for site in structure[0].all()] if len(structure) else []
    if not atoms:
        raise ValueError("it holds no mmCIF atoms. Save a small-molecule CIF as extended XYZ first")
    if unknown := [atom.name for atom in atoms if not atom.element.atomic_number]:
        raise ValueError(f"atom {unknown[0]!r} has no known element")
    positions = np.reshape([atom.pos.tolist() for atom in atoms], (-1, 3))
    return Atoms([atom.element.atomic_number for atom in atoms], positions, cell=structure.cell.parameters, pbc=True)


def load_xyz(path: Path) -> Any:
    import ase.io

    path.write_text(path.read_text().lstrip())
    count, comment, *rest = path.read_text().splitlines()
    if int(count) > len(rest):
        raise ValueError(
            f"it is cut short: its first line promises {int(count):,} atoms, and {len(rest):,} lines follow"
        )
    if "Properties=" in comment and not re.search(r"[=:\"]pos(itions)?:R:3", comment):  # ASE would put them all at 0
        raise ValueError("its Properties name no pos:R:3 column")
    return ase.io.read(path, index=0, format="extxyz")


def read_structure(name: FileName, dtype: torch.dtype = torch.float32) -> Structure:
    """The first model or frame of a PDB, mmCIF or extended XYZ file."""

    def load(path: Path) -> Structure:
        with warnings.catch_warnings(action="ignore"):
            atoms = loaders[path.suffix](path)
        if len(atoms) == 0:
            raise ValueError("it holds no atoms")
        if not np.isfinite(atoms.positions).all():
            raise ValueError(f"atom {np.isfinite(atoms.positions).all(1).argmin()} is not finite")
        structure = Structure(
            torch.tensor(atoms.numbers, dtype=torch.int64), torch.tensor(atoms.positions, dtype=dtype)
        )
        placeholder = not path.suffix.endswith("xyz") and np.allclose(atoms.cell.lengths(), 1)  # means "no cell"
        if placeholder or not atoms.pbc.any() or not atoms.cell.array.any():
            return structure
        return structure._replace(cell=torch.tensor(atoms.cell.array, dtype=dtype), pbc=tuple(atoms.pbc.tolist()))

    loaders = {
        ".pdb": load_pdb,
        ".ent": load_pdb,
        ".cif": load_mmcif,
        ".mmcif": load_mmcif,
        ".xyz": load_xyz,
        ".extxyz": load_xyz,
    }
    return read_file(name, dict.fromkeys(loaders, load))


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
        try:
            paths.append(Path(pooch.retrieve(source + file, f"sha256:{digest}", file, folder / "molecules")))
        except (OSError, ValueError) as error:
            raise ValueError(f"{file} was not fetched, so try again: {error}") from error
    return paths
