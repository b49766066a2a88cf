"""The cards on which the model is tried: those of `run.predict`, and some more."""

from gpulab.lockstep import Run
from gpulab.lockstep.model import GPUS
from gpulab.lockstep.prediction import Estimate

RATES = GPUS | {
    "RTX 3090": GPUS["RTX A6000"]._replace(processors=82, clock=1.695e9, bandwidth=936e9, tensor_flops=71e12),
    "A100 with 80 GB": GPUS["A100"]._replace(bandwidth=2039e9),
    "H200": GPUS["H100"]._replace(bandwidth=4800e9),
}
# By the whole name that CUDA gives, since an H100 NVL, say, has other rates than an H100 for SXM.
CARDS = {
    "Tesla T4": "T4",
    "NVIDIA L4": "L4",
    "NVIDIA RTX A6000": "RTX A6000",
    "NVIDIA GeForce RTX 3090": "RTX 3090",
    "NVIDIA A100-PCIE-40GB": "A100",
    "NVIDIA A100-SXM4-40GB": "A100",
    "NVIDIA A100-SXM4-80GB": "A100 with 80 GB",
    "NVIDIA H100 80GB HBM3": "H100",
    "NVIDIA H200": "H200",
}


def estimate(run: Run, gpu: str, scale: float) -> Estimate:
    """`run.predict`, for any of these."""
    return Estimate(run._records, RATES[gpu], scale)
