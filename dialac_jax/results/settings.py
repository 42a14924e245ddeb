"""The settings that results keep beside their numbers."""

import dataclasses
import math

from dialac_jax.errors import check_fields, check_range, ranged


@dataclasses.dataclass(frozen=True)
class EvaluateSettings:
    games: int = ranged(30, 1, 100_000)  # Whole games, for the score.
    game_max_steps: int = ranged(27_000, 1, 1_000_000)
    episodes: int = ranged(8, 1, 100_000)  # For each condition.
    max_steps: int = ranged(1_000, 1, 1_000_000)
    calibration_episodes: int = ranged(20, 3, 100_000)  # For Algorithm 1's μ and σ.
    offline_episodes: int = ranged(0, 0, 100_000)  # Zero is as many as `episodes`.
    offline_states: int = ranged(128, 3, 1_000_000)  # Evenly spaced over each clean episode.
    epsilon: float = ranged(0.01, 0, 1)
    controls: bool = True  # The checks of the theory, and the controls that the paper lacks.
    theory_states: int = ranged(32, 1, 1_000_000)  # Of each episode's offline states.
    film_steps: int = ranged(64, 0, 1_000)
    lpips_folder: str = ""

    @property
    def sampled_episodes(self) -> int:
        return self.offline_episodes or self.episodes

    def __post_init__(self) -> None:
        check_fields(self, "evaluate.")


@dataclasses.dataclass(frozen=True)
class AuditSettings:
    enabled: bool = False
    epsilons: tuple[float, ...] = tuple(2.0**power / 255 for power in range(-6, 3))  # To certify.
    minimum_score: float | None = None  # By default zero, or the lowest score seen if below it.

    def __post_init__(self) -> None:
        for epsilon in self.epsilons or (None,):
            check_range("audit.epsilons", epsilon, 1e-12)
        if self.minimum_score is not None:
            check_range("audit.minimum_score", self.minimum_score, -math.inf)


@dataclasses.dataclass(frozen=True)
class RobustnessSettings:
    enabled: bool = False
    epsilons: tuple[float, ...] = tuple(2.0**power / 255 for power in range(-2, 3))

    def __post_init__(self) -> None:
        for epsilon in self.epsilons or (None,):
            check_range("robustness.epsilons", epsilon, 1e-12)
