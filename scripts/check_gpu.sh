#!/bin/sh
# Runs the GPU tests and the GPU benchmark. Its output is what docs/scale.md needs.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
"$python" -c "import torch; print(torch.cuda.get_device_name(), torch.__version__)"
"$python" -m pytest tests/engine/test_gpu.py
"$python" benchmarks/scale.py gpu
