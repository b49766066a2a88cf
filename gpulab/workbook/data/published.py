"""Figures published in TorchMD-Net's pull request "Speed-up neighbors calculation", from one GPU."""

BATCH_SIZES = [2**power for power in range(11)]

# Milliseconds per inference by batch size, as far as each ran: before (torch_cluster) and after.
MILLISECONDS = {
    "ALA2": {
        "before": [5.59, 5.7, 5.94, 6.45, 7.38, 9.33, 16.32, 30.56, 59.32, 117.01],
        "after": [4.95, 4.97, 5.0, 5.1, 5.15, 5.36, 8.78, 15.83, 18.34, 21.69, 31.17],
    },
    "CLN": {
        "before": [6.52, 7.47, 12.41, 22.58, 43.11, 84.62, 167.19],
        "after": [5.09, 5.17, 8.2, 14.64, 16.31, 17.5, 20.1, 26.49, 44.89, 102.03, 306.84],
    },
    "DHFR": {
        "before": [50.94, 95.92, 185.88],
        "after": [16.53, 17.27, 18.78, 22.06, 28.89, 44.78, 86.33, 224.14, 835.28, 3724.39, 16505.3],
    },
    "FC9": {"before": [124.32], "after": [17.14, 18.84, 22.53, 30.08, 46.46, 85.3, 199.83, 595.96, 2234.87, 9306.15]},
}

# Percent of the profile, before and after. Rows overlap, since nested calls are counted in each.
SHARES: dict[str, dict[str, tuple[float, float] | None]] = {
    "CLN": {"search": (1.2, 0.8), "linear": (80.0, 94.9), "copies": None, "cudaFree": (78.6, 93.2)},
    "CLN x 64": {"search": (12.9, 1.3), "linear": (55.2, 91.5), "copies": (30.1, 3.3), "cudaFree": (54.3, 89.9)},
    "FC9": {"search": (13.0, 0.8), "linear": (59.2, 92.7), "copies": (24.9, 2.2), "cudaFree": (58.1, 91.0)},
}
