"""The figure of docs/deploy.md: how long an exported MLP policy takes to act in onnxruntime, on one thread."""

import statistics
import tempfile
import timeit
from pathlib import Path

import numpy as np
import onnxruntime

import tiller

with tempfile.TemporaryDirectory() as scratch:
    random, ends = np.random.default_rng(0), np.arange(100) % 10 == 9
    data = tiller.data.from_steps(
        random.normal(size=(100, 17)).astype(np.float32), random.uniform(-1, 1, (100, 6)), np.ones(100), ends, ends
    )
    run = tiller.train(tiller.agents.IQLConfig(), data=data, updates=1, out=Path(scratch, "run"), progress=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(*tiller.export(run, Path(scratch, "policy.onnx")), options)
    inputs = {"observation": data.observations[:1]}
    seconds = statistics.median(timeit.repeat(lambda: session.run(None, inputs), number=2000, repeat=9)) / 2000
    print(f"An action takes {seconds * 1e6:.1f} microseconds.")
