"""Your own encoder in a built-in agent. From this folder:

    tiller train iql --data LOG --env ID --updates 20000 --encoder own_encoder:FourierFeatures --out RUN
    tiller eval RUN --encoder own_encoder:FourierFeatures

or, for the same in Python: python own_encoder.py LOG ID RUN
"""

import argparse

import torch
from torch import Tensor

import tiller
from tiller.core import Spec, flat_size


class FourierFeatures(torch.nn.Module):
    """Adds learned sines and cosines to an observation that is one array (Li and Pathak, 2021).

    Tiller builds one for each network, from the spec of the scaled observation. It maps (B, ...) to (B, features).
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.project = torch.nn.Linear(flat_size(spec), 16)

    def forward(self, observation: Tensor) -> Tensor:
        flat = observation.reshape(len(observation), -1)
        angles = self.project(flat)
        return torch.cat([flat, angles.sin(), angles.cos()], -1)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train IQL with FourierFeatures, load it again and score it.")
    for name in ("log", "env", "out"):
        parser.add_argument(name)
    parser.add_argument("--updates", type=int, default=20_000)
    given = parser.parse_args()
    run = tiller.train(
        tiller.agents.IQLConfig(),
        data=given.log,
        env=given.env,
        updates=given.updates,
        out=given.out,
        eval_episodes=0,
        encoder=FourierFeatures,
    )
    # A run holds no code, so loading needs the encoder again.
    policy = tiller.load_policy(run, encoder=FourierFeatures)
    print(f"Mean return: {tiller.eval(policy, env=given.env).mean_return:.1f}")


if __name__ == "__main__":
    main()
