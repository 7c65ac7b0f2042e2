"""`export`: write a run's policy as a file, once that file is shown to act as the policy does."""

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import Any

import torch

from tiller.core import AgentConfig, Box, EncoderFactory, Policy, TillerError, preserve_rng, team_members
from tiller.core.atomic import atomic_output
from tiller.exporting.checking import require_same
from tiller.exporting.formats import WRITERS
from tiller.exporting.graph import StepGraph
from tiller.runs.run import RunSource, load_policy, open_checkpoint


def export(
    run: RunSource,
    to: str | os.PathLike[str],
    *,
    member: str | None = None,
    action_mask: bool | None = None,
    opset: int | None = None,
    agent: type[AgentConfig] | None = None,
    encoder: EncoderFactory | None = None,
) -> list[Path]:
    """Write a run's policy to the new .onnx or .pt2 file `to`, and return the paths written.

    A team gives the one `member` named, or else a file for each, as `policy.NAME.onnx`. A discrete policy takes an
    `action_mask` input if its run saw masks, unless that keyword says otherwise. `opset` is ONNX's operator set, by
    default 18. `agent` and `encoder` are as for `load_policy`.
    """
    to = Path(to)
    if (write := WRITERS.get(to.suffix.lower())) is None:
        raise TillerError(f"An export's name must end in {' or '.join(WRITERS)}, and {to} does not.")
    if opset is not None:
        if to.suffix.lower() != ".onnx":
            raise TillerError("Only an ONNX file has an operator set. Leave out --opset.")
        write = functools.partial(write, opset=opset)
    policies = _by_path(load_policy(run, agent=agent, encoder=encoder), member, to)
    for path, policy in policies.items():
        if path.exists():
            raise TillerError(f"{path} exists, and nothing is overwritten. Choose another --to.")
        if action_mask and isinstance(policy.specs.action, Box):
            raise TillerError("Only discrete actions have a mask. Leave out --action-mask.")
    masked = open_checkpoint(run).manifest["masked"] if action_mask is None else action_mask
    with contextlib.ExitStack() as outputs, preserve_rng(), torch.no_grad():  # No file appears until all are checked.
        torch.manual_seed(0)
        for path, policy in policies.items():
            graph = StepGraph(policy, masked=masked and not isinstance(policy.specs.action, Box))
            require_same(graph, write(graph, outputs.enter_context(atomic_output(path))))
    return list(policies)


def _by_path(policy: Any, member: str | None, to: Path) -> dict[Path, Policy]:
    if not (members := team_members(policy.specs)):
        if member is not None:
            raise TillerError("This run is not a team's. Leave out --member.")
        return {to: policy}
    if member is not None:
        return {to: policy.member(member)}
    paths = {to.with_stem(f"{to.stem}.{re.sub(r'[^A-Za-z0-9_-]', '_', name)}"): name for name in members}
    if len({str(path).lower() for path in paths}) < len(members):
        raise TillerError("Two members would share a file name. Export each with --member.")
    return {path: policy.member(name) for path, name in paths.items()}
