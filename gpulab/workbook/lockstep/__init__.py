"""Run the CUDA build of Warp kernels on the CPU, 32 threads at a time, checking and counting as they go.

docs/architecture.md says which file does what, and in which order to read them.
"""
