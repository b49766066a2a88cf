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
      GPULAB_DATA: /tmp/gpulab-data
    steps:
      - run: apt-get update && apt-get install -y curl git make python3-dev python3-venv
      - uses: actions/checkout@v5
      - name: Let git read the checkout, which another user owns
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - name: Install the workbook, its peers, Transformer Engine and CUDA DGL
        run: .ci/install-gpu
      - name: Download the real molecules and the car
        run: .ci/fetch-data
      - name: Record the report, and go on if a stage ran out of time
        run: make gpu-report || { grep -q "^Not finished" gpu-report/summary.txt && make gpu-report; }
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gpu-report
          path: gpu-report
