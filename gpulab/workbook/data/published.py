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
