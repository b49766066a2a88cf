"""Run the CUDA build of Warp kernels on the CPU, 32 threads at a time, checking and counting as they go.

docs/architecture.md says which file does what, and in which order to read them. The function `workbook.lockstep` hides
this package's name, so reach its files with `from gpulab.lockstep.ptx import ...`.
"""
