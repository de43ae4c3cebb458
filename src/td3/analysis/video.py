"""Records one episode as a GIF or an MP4."""

import itertools
import os
import sys
from pathlib import Path
from typing import Any

from td3.agent import TD3
from td3.analysis.evaluation import get_single_env, get_test_seeds
from td3.collection.rollouts import run_episodes
from td3.envs.adapters.base import VectorEnvAdapter
from td3.envs.factory import EnvFactory
from td3.envs.validation import call_user_code
from td3.errors import EnvError, SettingError, import_optional
from td3.runs.writer import translate_write_errors
from td3.types import Array
from td3.utils.files import write_atomically

MAX_FPS = 30
MAX_FRAMES = 1000  # a GIF is kept in memory until it is written


def prepare_video(path: Path) -> None:
    """Call this before creating an environment: MuJoCo selects its renderer when it is imported."""
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise SettingError(f"The name of a video must end in .gif or .mp4; got {path.name}.")
    import_optional("imageio_ffmpeg", extra="video")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if sys.platform == "linux" and not has_display:
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


def record_video(agent: TD3, env_factory: EnvFactory, path: Path) -> None:
    rendering_factory = EnvFactory(
        env_factory.env, {**env_factory.kwargs, "render_mode": "rgb_array"}
    )
    try:
        with (
            translate_write_errors(path),
            write_atomically(path) as temporary,
            rendering_factory.open_envs(agent.state.spaces) as envs,
        ):
            write_frames(agent, envs, temporary)
    except EnvError as error:
        error.add_note(
            'For a video, the environment must accept render_mode="rgb_array" and have render().'
        )
        raise


def write_frames(agent: TD3, envs: VectorEnvAdapter, path: Path) -> None:
    env, policy = get_single_env(envs, "A video").env, agent.trainer.schedule.get_eval_policy()
    fps = getattr(env, "metadata", {}).get("render_fps") or MAX_FPS
    stride, step_counter = max(1, round(fps / MAX_FPS)), itertools.count()
    options: dict[str, Any] = (
        {"duration": 1000 * stride / fps, "loop": 0}
        if path.suffix.lower() == ".gif"
        else {"fps": fps / stride, "macro_block_size": 2, "ffmpeg_log_level": "error"}
    )
    with import_optional("imageio.v2", extra="video").get_writer(path, **options) as writer:

        def render_and_act(observations: Array) -> Array:
            frame_index, offset = divmod(next(step_counter), stride)
            if not offset and frame_index < MAX_FRAMES:
                image = call_user_code("render()", env.render)
                if getattr(image, "ndim", 0) != 3:
                    raise EnvError(f"render() returned {type(image).__name__}, not an RGB array.")
                writer.append_data(image)
            return policy(observations)

        step_limit = min(agent.config.eval_max_steps, MAX_FRAMES * stride)
        run_episodes(
            lambda: render_and_act,
            envs,
            get_test_seeds(1),
            step_limit,
            interface=agent.trainer.interface,
        )
