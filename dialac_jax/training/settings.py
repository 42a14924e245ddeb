"""The trainer's settings. The defaults are the `cpu` recipe. A step is one action: four frames."""

import dataclasses

from dialac_jax.agent.spec import ObsSpec
from dialac_jax.errors import DialacError, check_fields, one_of, ranged
from dialac_jax.policy.network import Architecture

USUAL_STACK = 4

# A first layer of 4 x 4 patches is fine enough to see a bullet, at a fifth of the Nature
# network's arithmetic. Without the mean frame, sprites are a faint ripple on the background.
SMALL_NETWORK = Architecture(
    convolutions=((32, 4, 4), (64, 3, 3), (32, 3, 1)),
    shared=(256,),
    stream=(),
    centred=True,
    gain=8.0,
)


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    """Double DQN with n-step returns. docs/training.md explains each setting."""

    steps: int = ranged(5_000_000, 1)
    envs: int = ranged(32, 1, 4096)

    # Replay
    capacity_steps: int = ranged(400_000, 1)
    warmup_steps: int = ranged(10_000, 1)
    batch_size: int = ranged(256, 1, 65_536)
    samples_per_step: float = ranged(3.0, 0.01, 1024)
    priority_exponent: float = ranged(0.0, 0, 1)  # Zero is uniform replay.
    importance_exponent: float = ranged(0.4, 0, 1)  # Rises to 1 by the last step.

    # Targets
    discount: float = ranged(0.99, 0, 1)
    return_steps: int = ranged(10, 1, 100)
    rewards: str = one_of("sign", "root", "raw")
    life_ends_return: bool = True
    life_penalty: float = ranged(0.0, 0)
    death_lag_steps: int = ranged(0, 0, 1000)
    reward_lag_steps: int = ranged(0, 0, 1000)
    target_period_steps: int = ranged(2_000, 1)

    # Optimizer
    optimizer: str = one_of("muon", "adam")
    learning_rate: float = ranged(1.5e-3, 1e-9, 1)
    cooldown_share: float = ranged(0.3, 0, 1)
    weight_decay: float = ranged(0.1, 0, 1)
    adam_epsilon: float = ranged(1e-5, 1e-12, 1)
    max_grad_norm: float = ranged(10.0, 1e-6)
    revival_period_steps: int = ranged(0, 0)  # Zero never restarts a unit.

    # Exploration
    exploration_steps: int = ranged(50_000, 1)
    final_epsilon: float = ranged(0.02, 0, 1)

    # SA-DDQN's regulariser
    robust_weight: float = ranged(0.0, 0)  # κ. Zero is vanilla training.
    robust_solver: str = one_of("interval", "crown_ibp", "pgd")
    robust_labels: str = one_of("online", "target")  # The network whose greedy action is a*.
    robust_epsilon: float = ranged(1 / 255, 0)
    robust_start_steps: int = ranged(0, 0)
    robust_ramp_steps: int = ranged(200_000, 1)
    robust_pgd_steps: int = ranged(5, 1, 1000)

    # The training curve
    validation_period_steps: int = ranged(250_000, 1)
    validation_games: int = ranged(8, 1, 1000)
    validation_max_steps: int = ranged(5_000, 3)

    @property
    def least_rows(self) -> int:
        """Of replay: a return, a stack and both lags must fit in it."""
        return self.return_steps + self.death_lag_steps + self.reward_lag_steps + 2 * USUAL_STACK

    def is_due(self, step: int, period: int) -> bool:
        """Whether the last step of all the environments passed a multiple of `period`."""
        return step % period < self.envs

    def __post_init__(self) -> None:
        check_fields(self, "train.")
        least = self.envs * self.least_rows
        if self.capacity_steps < least:
            raise DialacError(
                f"train.capacity_steps must be at least {least} for {self.envs} environments and "
                f"{self.return_steps}-step returns, not {self.capacity_steps}."
            )


def network_for(obs: ObsSpec, network: Architecture) -> Architecture:
    """The default convolutions are sized for Atari. Any that the user chose must fit an image."""
    has_default_convolutions = network.convolutions == SMALL_NETWORK.convolutions
    if not obs.is_image or (has_default_convolutions and not network.fits(obs)):
        return dataclasses.replace(network, convolutions=(), centred=False, gain=1.0)
    return network
