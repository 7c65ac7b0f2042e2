"""A function of tensors as a native program, with none of the checks that would fall back to torch."""

import torch

from tiller.engine.native.compiler import find_compiler
from tiller.engine.native.program import NativeProgram
from tiller.engine.recorder import Recorder
from tiller.engine.recording import Call


def compiled(function, *inputs):
    """Gives the program, ready to run on the inputs as they were, and torch's own results."""
    recorder = Recorder()
    with recorder.watching():
        results = function(*inputs)
    assert recorder.refusal is None
    recording = recorder.recording
    recording.outputs = [recorder.view_of(each) for each in results]
    expected = [each.detach().clone() for each in results]
    for buffer, before in recorder.overwritten.items():
        recording.external[buffer].copy_(before)
    return NativeProgram(recording, find_compiler()), expected


def left_to_torch(program):
    return [str(each.function) for each in program.instructions if isinstance(each, Call)]


def assert_like_torch(cases, *inputs, rtol=2e-5, atol=2e-6):
    """Each case gives a tensor or several. All go into one program, since a build takes longer than they do."""
    names = []

    def every_case(*given):
        results = []
        for name, case in cases.items():
            own = case(*given)
            results += own if isinstance(own, tuple | list) else [own]
            names.extend([name] * (len(results) - len(names)))
        return results

    program, expected = compiled(every_case, *inputs)
    assert left_to_torch(program) == []
    program.run()
    faults = []
    for name, ours, theirs in zip(names, program.outputs, expected, strict=True):
        try:
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            faults.append(f"{name}: {error}")
    assert not faults, "\n".join(faults)
    return program
