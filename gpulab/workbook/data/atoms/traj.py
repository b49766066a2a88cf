"""ASE's own trajectories, which hold arrays and JSON."""

from pathlib import Path

from ase import Atoms

from gpulab.workbook.data.atoms.frames import first_frame


def load_traj(path: Path) -> Atoms:
    with path.open("rb") as file:  # given a name, ASE would take what follows an @ for a frame's number
        signature = file.read(24)
        if signature.startswith(b"PickleTrajectory"):
            raise ValueError("it is in ASE's old pickle format, which can run code when it is read")
        if not signature[8:].startswith(b"ASE-Trajectory"):
            raise ValueError("it is not an ASE trajectory, though other programs also use the name .traj")
        file.seek(0)
        try:
            return first_frame(file, "traj")
        except (StopIteration, IndexError):
            raise ValueError("it holds no frames") from None
        except ValueError as error:
            raise ValueError(f"its first frame is damaged or cut short ({error})") from error
