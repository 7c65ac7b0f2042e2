"""Fine-tuning from a mediocre Pendulum log, with the curves drawn to a picture. Needs matplotlib.

The log is 100 exploring episodes of a half-trained PPO. Finished runs in --out are kept, so the work can be split up.
"""

import argparse
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

import tiller
from tiller.agents import CQLConfig, IQLConfig, ODTConfig, PPOConfig

ENV, MEDIOCRE = "Pendulum-v1", -700
AGENTS = {  # Config, updates and steps.
    "iql": (IQLConfig(), 4000, 6000),
    "cal-ql": (CQLConfig(calibrated=True), 2000, 6000),
    "odt": (ODTConfig(), 2000, 30_000),
}
QUIET = {"env": ENV, "threads": 1, "progress": False}


def mediocre_log(out: Path) -> tiller.Dataset:
    """From the first seed of a short PPO run whose episodes average within 50 of the mark."""
    for seed in range(30):
        log, run = out / f"log-{seed}", out / f"ppo-{seed}"
        if not log.exists():
            tiller.train(PPOConfig(gamma=0.98, lam=0.9), env_steps=17_500, seed=seed, out=run, eval_episodes=0, **QUIET)
            tiller.collect(run, episodes=100, to=log, explore=True)
        if abs((data := tiller.load_dataset(log)).returns.mean() - MEDIOCRE) < 50:
            return data
    raise SystemExit("No PPO run was mediocre.")


def curve(name: str, seed: int, data: tiller.Dataset, out: Path) -> dict[int, float]:
    """Mean return over 30 episodes by environment steps. Step 0 is the end of the offline phase."""
    config, updates, steps = AGENTS[name]
    if not (path := out / f"{name}-{seed}").exists():
        tiller.train(
            config, data=data, updates=updates, env_steps=steps, seed=seed, out=path, eval_episodes=30, **QUIET
        )
    points = {row["env_steps"]: row["mean_return"] for row in tiller.Run(path).metrics if "mean_return" in row}
    final = tiller.eval(path, episodes=30, seed=1000).mean_return
    print(
        f"{name} seed {seed}: curve {[round(value) for value in points.values()]}, final score {final:.1f}", flush=True
    )
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/fine-tuning"))
    parser.add_argument("--agents", nargs="*", default=list(AGENTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    data = mediocre_log(options.out)
    print(f"The log's mean return is {data.returns.mean():.1f}.", flush=True)
    figure, panels = plt.subplots(1, len(AGENTS), figsize=(11, 3.2), sharey=True, layout="constrained")
    for name, panel in zip(options.agents, panels, strict=False):
        curves = [curve(name, seed, data, options.out) for seed in options.seeds]
        for seed, points in zip(options.seeds, curves, strict=True):
            panel.plot(list(points), list(points.values()), marker="o", label=f"seed {seed}")
        panel.axhline(data.returns.mean(), color="grey", linestyle="--", label="the log")
        panel.set(title=name, xlabel="environment steps after offline training")
        print(f"{name} mean curve: {[round(statistics.mean(each[step] for each in curves)) for step in curves[0]]}")
    panels[0].set_ylabel("mean return, 30 episodes")
    panels[0].legend()
    figure.savefig(options.out / "fine-tuning.png", dpi=90)


if __name__ == "__main__":
    main()
