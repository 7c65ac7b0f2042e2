"""A run's policy and its exports behind one interface: `reset()`, then `actions, status = controller(readings)`."""

import ctypes
import json
import re
import subprocess
import warnings

import numpy as np
import onnxruntime

import tiller
from tiller.exporting.source.interpreter import Interpreter

STRICT = ["gcc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-O2"]


class InActor:
    def __init__(self, run, **options):
        self.actor = tiller.Actor(tiller.load_policy(run, **options))
        self.reset = self.actor.reset

    def __call__(self, readings):
        with warnings.catch_warnings(action="ignore"):
            return np.ravel(self.actor(np.array(readings, float))), self.actor.status


class InOnnx:
    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        self.about = json.loads(self.session.get_modelmeta().custom_metadata_map["tiller"])
        self.reset()

    def reset(self):
        self.state = self.about["initial_state"]

    def __call__(self, readings):
        given = {"observation": readings, "reward": 0, **self.state}
        inputs = {name: np.array([given[name]], kind["dtype"]) for name, kind in self.about["inputs"].items()}
        action, *state, status = (batch[0] for batch in self.session.run(self.about["outputs"], inputs))
        self.state = dict(zip(self.state, state, strict=True))
        return np.ravel(action), int(status)


class InC:
    def __init__(self, path):
        subprocess.run([*STRICT, "-shared", "-fPIC", path, "-lm", "-o", path.with_suffix(".so")], check=True)
        library = ctypes.CDLL(str(path.with_suffix(".so")))
        self._reset, self._step = (getattr(library, f"{path.stem}_{name}") for name in ("reset", "step"))
        self.count = len(re.findall(r"^    \w+?_OUT_\w+,", path.with_suffix(".h").read_text("utf-8"), re.MULTILINE))
        self.state = ctypes.create_string_buffer(b"\xff" * 100_000)  # NaN, wherever a reset leaves it alone.
        self.reset()

    def reset(self):
        self._reset(self.state)

    def __call__(self, readings):
        actions = (ctypes.c_float * self.count)()
        status = self._step(self.state, (ctypes.c_float * len(readings))(*readings), actions)
        return np.array(actions, float), status


class InText:
    def __init__(self, path):
        self.text = path.read_text("utf-8")
        self.inputs = re.findall(r"^    (in_\w+) : REAL;", self.text, re.MULTILINE)
        self.reset()

    def reset(self):
        self.block = Interpreter(self.text)

    def __call__(self, readings, automatic=True, **switches):
        *actions, status = self.block(
            automatic=automatic, **switches, **dict(zip(self.inputs, readings, strict=True))
        ).values()
        return np.array(actions), status


def exported(run, path, **options):
    tiller.export(run, path, **options)
    return {".onnx": InOnnx, ".c": InC, ".st": InText}[path.suffix](path)


def passes_under_the_sanitizers(path):
    """Whether the test that comes with a C file passes, with no fault of memory or arithmetic."""
    sources, program = [path, path.with_stem(f"{path.stem}_test")], path.with_suffix(".out")
    checks = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    subprocess.run([*STRICT, *checks, "-DTEST_MAIN", *sources, "-lm", "-o", program], check=True)
    done = subprocess.run([program], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
    return done.returncode == 0 and not done.stderr and done.stdout.startswith("0 of 128 steps differ")
