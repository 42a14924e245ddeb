"""The monitor as a Gymnasium wrapper."""

from typing import Any

import gymnasium

from dialac_jax.agent.agent import AgentLike
from dialac_jax.detection.monitor import Monitor
from dialac_jax.detection.watcher import Watched, Watcher


class Monitored(gymnasium.Wrapper):
    """Puts the episode's `Verdict` in `info["verdict"]`, and the agent's next action in
    `info["action"]`. Wrap it around all your preprocessing, so that it sees what the agent sees.
    """

    def __init__(self, env: gymnasium.Env, monitor: Monitor, q_fn: AgentLike) -> None:
        super().__init__(env)
        self.watcher = Watcher(monitor, q_fn)
        self._first_action = int(getattr(env.action_space, "start", 0))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.watcher.reset()
        return obs, info | self._entries(self.watcher.step(obs))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        watched = self.watcher.step(obs, float(reward), int(action) - self._first_action)
        return obs, reward, terminated, truncated, info | self._entries(watched)

    def _entries(self, watched: Watched) -> dict[str, Any]:
        return {"verdict": watched.verdict, "action": watched.action + self._first_action}
