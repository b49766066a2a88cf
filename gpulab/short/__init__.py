"""Each layer in one file of plain Warp, within limits that it states. `gpulab export LAYER --short` prints it."""
