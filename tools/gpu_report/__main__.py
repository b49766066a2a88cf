"""`make gpu-report`: run everything that needs a GPU, and record it in one folder. See docs/gpu-setup.md."""

import argparse
import signal
import sys
from pathlib import Path

STAGES = ("doctor", "tests", "benchmarks", "lessons")  # the most telling first


def main() -> int | str:
    parser = argparse.ArgumentParser("python -m tools.gpu_report", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)} (default: all)")
    parser.add_argument("--folder", type=Path, default=Path("gpu-report"), help="default: gpu-report")
    options = parser.parse_args()
    if unknown := [stage for stage in options.stages if stage not in STAGES]:
        return f"gpu-report: name stages from '{' '.join(STAGES)}', with spaces between them, got {unknown[0]!r}."
    try:
        import torch

        if not torch.cuda.is_available():
            return "gpu-report: torch finds no GPU here, so there is nothing to record. `gpulab doctor` says why."
        from tools.gpu_report.report import locked, make_report
    except ModuleNotFoundError as error:
        return f"gpu-report: {sys.executable} has no {error.name}. Run `make install` first."
    for ending in (signal.SIGTERM, signal.SIGHUP):  # or a dropped connection would leave steps running on the GPU
        if signal.getsignal(ending) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(ending, signal.default_int_handler)
    try:
        folder = options.folder.expanduser().resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            return make_report(folder, [stage for stage in STAGES if stage in (options.stages or STAGES)])
    except (OSError, ValueError) as error:
        return f"gpu-report: {error}"
    except KeyboardInterrupt:
        return "gpu-report: interrupted. Run it again to go on from here."


if __name__ == "__main__":
    sys.exit(main())
