"""Films of a policy's episodes, as MP4 or GIF."""

import contextlib
import errno
import importlib
import importlib.util
import itertools
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import PIL.Image

from tiller.core import Policy, TillerError, preserve_rng, seed_everything
from tiller.core.atomic import atomic_output
from tiller.core.messages import how_to_install
from tiller.envs.collector import Collector, make_vector_env
from tiller.envs.episodes import acting, first_episodes
from tiller.envs.making import EnvSource, env_name
from tiller.envs.options import drawing
from tiller.envs.task_adapter import adapted

MOST_FRAMES = {"mp4": 10_000, "gif": 1000}  # A GIF is held in memory until it is complete.


def require_recordable(env: EnvSource, kind: str) -> None:
    """Refuse a kind of file or an environment that cannot make a film."""
    if kind not in MOST_FRAMES:
        raise TillerError("A video's name must end in .mp4 or .gif.")
    if kind == "mp4" and importlib.util.find_spec("imageio_ffmpeg") is None:
        raise TillerError(f"MP4, unlike GIF, needs an extra. {how_to_install('video')}")
    with preserve_rng(), contextlib.closing(drawing(env)()) as made:
        made.reset(seed=0)
        _frame(made, env_name(env))


def record_video(policy: Policy, env: EnvSource, path: str | os.PathLike[str], seed: int) -> None:
    """Film the episode with this seed, one frame for each of the policy's steps, up to `MOST_FRAMES`."""
    kind = Path(path).suffix.lower()[1:]
    with preserve_rng(), acting(policy) as device, contextlib.closing(make_vector_env(drawing(env), 1)) as envs:
        seed_everything(seed)
        filmed = _LastFrame(envs.envs[0], env_name(env))  # type: ignore[attr-defined]
        envs.envs[0] = filmed  # type: ignore[attr-defined]
        frames = _frames(Collector(envs, adapted(policy, env), seed, device), filmed, MOST_FRAMES[kind])
        with atomic_output(Path(path), overwrite=True) as partial:
            (_write_gif if kind == "gif" else _write_mp4)(partial, frames, filmed.metadata.get("render_fps") or 30)


class _LastFrame(gym.Wrapper[Any, Any, Any, Any]):
    """Draws after each step, since by the time the collector returns, a finished episode has been reset."""

    def __init__(self, env: gym.Env[Any, Any], name: str) -> None:
        super().__init__(env)
        self.name = name

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self.frame = _frame(self.env, self.name)
        return outcome


def _frames(collector: Collector, filmed: _LastFrame, most: int) -> Iterator[np.ndarray]:
    yield _frame(filmed, filmed.name)
    for _ in itertools.islice(first_episodes(collector, most), most - 1):
        yield filmed.frame


def _frame(env: gym.Env[Any, Any], name: str) -> np.ndarray:
    try:
        frame: Any = env.render() if env.render_mode == "rgb_array" else None
    except gym.error.DependencyNotInstalled as error:
        raise TillerError(f"{name} cannot draw itself: {error}") from None
    if np.ndim(frame) != 3 or np.shape(frame)[-1] != 3:
        raise TillerError(f"A video needs RGB frames, which {name} does not draw under render_mode='rgb_array'.")
    return np.array(frame, np.uint8, order="C")


def _write_gif(path: Path, frames: Iterator[np.ndarray], rate: float) -> None:
    pictures = (PIL.Image.fromarray(frame).quantize(method=PIL.Image.Quantize.FASTOCTREE) for frame in frames)
    # Browsers slow down anything shorter than 20 ms.
    next(pictures).save(path, save_all=True, append_images=pictures, duration=max(1000 / rate, 20), loop=0)


def _write_mp4(path: Path, frames: Iterator[np.ndarray], rate: float) -> None:
    """Runs ffmpeg itself, since imageio's writer does not notice when it fails, as on a full disk."""
    first = next(frames)
    source = f"-f rawvideo -pix_fmt rgb24 -s {first.shape[1]}x{first.shape[0]} -r {rate} -i -"
    codec = "-vf scale=ceil(iw/2)*2:ceil(ih/2)*2 -vcodec libx264 -pix_fmt yuv420p -crf 25"  # It needs even sides.
    program = importlib.import_module("imageio_ffmpeg").get_ffmpeg_exe()
    # Absolute, so that ffmpeg never takes the name for an option or a protocol.
    command = [program, "-v", "error", *source.split(), *codec.split(), path.absolute()]
    # In a session of its own, so that a Ctrl-C which training defers does not end it.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as ffmpeg:
        assert ffmpeg.stdin is not None
        for frame in itertools.chain([first], frames):
            try:
                ffmpeg.stdin.write(frame.tobytes())
            except BrokenPipeError:
                break
        said = ffmpeg.communicate()[1].decode(errors="replace").strip()
    if ffmpeg.returncode or said:  # Older versions exit with 0 after a failed write.
        raise OSError(errno.EIO, f"ffmpeg failed ({said.splitlines()[0] if said else ffmpeg.returncode})")
