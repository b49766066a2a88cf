"""ASE's own trajectories, which hold arrays and JSON."""

from ase import Atoms
from ase.io.trajectory import read_traj

from gpulab.workbook.data.files import File


def load_traj(file: File) -> Atoms:
    signature = file.read(24)
    if signature.startswith(b"PickleTrajectory"):
        raise ValueError("it is in ASE's old pickle format, which can run code when it is read")
    if not signature[8:].startswith(b"ASE-Trajectory"):
        raise ValueError("it is not an ASE trajectory, though other programs also use the name .traj")
    file.seek(0)
    try:
        return next(read_traj(file, slice(1)))
    except (StopIteration, IndexError):
        raise ValueError("it holds no frames") from None
    except ValueError as error:
        raise ValueError(f"its first frame is damaged or cut short ({error})") from error
