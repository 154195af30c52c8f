name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: .ci/run

  # Needs a self-hosted Hopper runner with the label `gpu`, and the repository variable GPU_RUNNER
  # set to `true`. It skips pull requests, which would run a stranger's code on that machine.
  gpu:
    if: vars.GPU_RUNNER == 'true' && github.event_name != 'pull_request'
    needs: cpu
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run --sessions demo
      - name: Require a GPU, since the sessions pass without one
        run: .venv/bin/python -c "import torch; print(torch.cuda.get_device_name())"
      - run: .ci/run --sessions sm90 sm100 sm120 linear cuda12 transformers distributed
