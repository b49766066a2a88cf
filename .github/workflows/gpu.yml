name: GPU

# Started by hand, since it needs a runner of your own: see docs/gpu-setup.md.
on: workflow_dispatch

permissions:
  contents: read

jobs:
  test:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    container:
      image: nvcr.io/nvidia/cuda:13.0.1-cudnn-devel-ubuntu24.04
      options: --gpus all --shm-size 8g
    env:
      GPULAB_REQUIRE_GPU: "1"
    steps:
      - run: apt-get update && apt-get install -y git make python3-dev python3-venv
      - uses: actions/checkout@v5
      - name: Install the workbook, Transformer Engine and CUDA DGL
        run: .ci/install-gpu
      - name: Every back end must work
        run: .venv/bin/gpulab doctor --strict
      - name: Unit tests and pytest --nbval
        run: make test
      - run: .venv/bin/gpulab bench all --device cuda --full --output gpu-results.json
        if: ${{ !cancelled() }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gpu-results
          path: gpu-results.json
