# The whole suite on Apple silicon, where Apple's compiler and a GPU run the Metal shaders.
name: macOS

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
  test:
    runs-on: macos-15
    timeout-minutes: 75
    env:
      # Hosted runners report so little GPU memory that PyTorch's own limit refuses small tensors.
      PYTORCH_MPS_HIGH_WATERMARK_RATIO: "0.0"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: pyproject.toml
      - name: Run the suite
        timeout-minutes: 45
        run: make test-all
      - name: Require that a GPU took part
        if: ${{ !cancelled() }}
        # Without one, the suite passes on the stand-in alone.
        run: .venv/bin/python -c "import torch; assert torch.ones(2, device='mps').sum() == 2"
      - name: Check the installed kernels
        if: ${{ !cancelled() }}
        run: .venv/bin/python -m convops check
      - name: Try the report
        if: ${{ !cancelled() }}
        run: .venv/bin/python -m convops report --quick
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: convops-report/
