"""`gpulab data fetch`: download the benchmarks' molecules."""

from gpulab.workbook.data.files import data_folder
from gpulab.workbook.data.structures import SOURCE, fetch_molecules


def run(action: str, source: str | None) -> int:
    print(*fetch_molecules(data_folder(), source or SOURCE), sep="\n")
    return 0
