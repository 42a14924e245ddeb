"""Double Q-learning as pure functions: targets, the loss, the optimizer and one update."""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from dialac_jax.batch_sizes import batch_sizes
from dialac_jax.devices import gathered, spread, whole_shares
from dialac_jax.keys import key_from_seed
from dialac_jax.policy.network import Params, QNetwork
from dialac_jax.policy.policy import network_agent
from dialac_jax.training.replay import Batch, gather
from dialac_jax.training.robustness import regulariser
from dialac_jax.training.settings import TrainSettings

_FINAL_RATE_SHARE = 0.05
_RAMP_UPDATES = 50


class Learner(NamedTuple):
    params: Params
    target_params: Params
    optimizer_state: Any


def shape_reward(points: np.ndarray, kind: str) -> np.ndarray:
    """Game points in the units that the agent learns. "root" keeps their order; 100 becomes 1."""
    sign = np.sign(points)
    return {"sign": sign, "root": sign * np.sqrt(np.abs(points) / 100), "raw": points}[kind]


def double_q_target(reward: Array, discount: Array, online_q: Array, target_q: Array) -> Array:
    """The online network picks the next action and the target network values it."""
    chex.assert_rank([reward, discount, online_q, target_q], [0, 0, 1, 1])
    return reward + discount * target_q[jnp.argmax(online_q)]


def exploration_rate(settings: TrainSettings, step: int) -> float:
    return float(np.interp(step, (0, settings.exploration_steps), (1, settings.final_epsilon)))


def learning_rate(settings: TrainSettings, step: int, updates_since_start: int) -> float:
    """Ramps up after each start, holds, and falls over the last `cooldown_share` of the steps."""
    ramp = min(1, (updates_since_start + 1) / _RAMP_UPDATES)
    left = 1 - step / settings.steps
    cooled = left / settings.cooldown_share if settings.cooldown_share else 1
    return settings.learning_rate * ramp * min(1, max(cooled, _FINAL_RATE_SHARE))


def optimizer(settings: TrainSettings, rate: float | Array) -> optax.GradientTransformation:
    """Adam throughout, or Muon on the hidden layers' kernels and Adam on the rest."""

    def hidden_kernels(params: Params) -> Params:
        return jax.tree.map_with_path(
            lambda path, _: path[-1].key == "kernel" and not path[0].key.endswith("_out"), params
        )

    def as_matrices(params: Params) -> Params:
        def axes(hidden: bool, kernel: Array) -> optax.contrib.MuonDimensionNumbers | None:
            inputs = tuple(range(kernel.ndim - 1))
            return optax.contrib.MuonDimensionNumbers(inputs, -1) if hidden else None

        return jax.tree.map(axes, hidden_kernels(params), params)

    if settings.optimizer == "adam":
        step = optax.adamw(
            rate, eps=settings.adam_epsilon, weight_decay=settings.weight_decay, mask=hidden_kernels
        )
    else:
        step = optax.contrib.muon(
            rate,
            beta=0.9,
            eps=settings.adam_epsilon,
            weight_decay=settings.weight_decay,
            muon_weight_dimension_numbers=as_matrices,
            consistent_rms=0.2,  # Steps as large as Adam's, so that one rate serves both.
        )
    return optax.chain(optax.clip_by_global_norm(settings.max_grad_norm), step)


def new_learner(settings: TrainSettings, params: Params) -> Learner:
    return Learner(copied(params), copied(params), jax.jit(optimizer(settings, 0.0).init)(params))


@jax.jit
def copied(params: Params) -> Params:
    return jax.tree.map(jnp.copy, params)


def q_values(network: QNetwork, params: Params, states: Array) -> Array:
    return jax.vmap(lambda obs: network.apply({"params": params}, obs))(states)  # type: ignore[return-value]


@functools.partial(jax.jit, static_argnums=0)
def greedy_actions(network: QNetwork, params: Params, states: Array) -> Array:
    return q_values(network, params, states).argmax(-1)


def batch_loss(
    params: Params,
    target_params: Params,
    network: QNetwork,
    settings: TrainSettings,
    frames: Array,
    batch: Batch,
    ramped: float | None = None,
) -> tuple[Array, Array]:
    """The loss summed over a batch, and each sample's TD error.

    It is the importance-weighted sum of the Huber loss and, once that has `ramped` at all, the
    regulariser.
    """
    states, next_states = (
        gather(frames, jnp.asarray(slots), network.obs.shape)
        for slots in (batch.slots, batch.next_slots)
    )
    targets = jax.vmap(double_q_target)(
        jnp.asarray(batch.reward),
        jnp.asarray(batch.discount),
        q_values(network, lax.stop_gradient(params), next_states),
        q_values(network, target_params, next_states),
    )
    q = q_values(network, params, states)
    taken = q[jnp.arange(len(states)), batch.action]
    losses = batch.weight * optax.huber_loss(taken, targets)
    if ramped is not None:
        term = functools.partial(
            regulariser, settings, network_agent(network, params), ramped=ramped
        )
        labels = (
            q if settings.robust_labels == "online" else q_values(network, target_params, states)
        )
        # A sample's Q-values change with every update, so they give each a start of its own.
        draws = lax.bitcast_convert_type(
            lax.stop_gradient(q).sum(1).astype(jnp.float32), jnp.uint32
        )
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key_from_seed(0), draws)
        losses += batch.weight * jax.vmap(term)(states, labels.argmax(1), keys)
    return losses.sum(), targets - taken


def update(
    network: QNetwork,
    settings: TrainSettings,
    learner: Learner,
    frames: Array,
    batch: Batch,
    rate: float,
    ramped: float | None = None,
) -> tuple[Learner, Array]:
    """One step of the optimizer on the mean loss. Also returns each sample's TD error.

    It reuses the memory of `learner`, which cannot be read afterwards.
    """
    # A CPU is much faster on pieces whose activations stay in its cache. Each is a call of its
    # own, because inside a compiled loop XLA is ten times slower at a kernel's gradient.
    most = batch_sizes().replayed or settings.batch_size
    size = max(n for n in range(1, most + 1) if settings.batch_size % n == 0)
    total, td_errors = None, []
    for first in range(0, settings.batch_size, size):
        piece = Batch(*(field[first : first + size] for field in batch))
        grads, errors = _gradient(
            network, settings, learner.params, learner.target_params, frames, piece, ramped
        )
        total = grads if total is None else _add(total, grads)
        td_errors.append(errors)
    return _step(settings, learner, total, rate, td_errors)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gradient(
    network: QNetwork,
    settings: TrainSettings,
    params: Params,
    target_params: Params,
    frames: Array,
    piece: Batch,
    ramped: float | None,
) -> tuple[Params, Array]:
    """This piece's part of the mean loss's gradient, and its TD errors."""
    # The mean frame is never trained. Saying so lets both networks share the centred input.
    target_params = {**target_params, **{k: v for k, v in params.items() if k == "mean_frame"}}

    def part_of_mean(params: Params) -> tuple[Array, Array]:
        loss, errors = batch_loss(
            params, target_params, network, settings, frames, _shared_out(piece), ramped
        )
        return loss / settings.batch_size, errors[: len(piece.action)]

    return gathered(jax.grad(part_of_mean, has_aux=True)(params))


_add = jax.jit(optax.tree.add, donate_argnums=0)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _step(
    settings: TrainSettings, learner: Learner, grads: Params, rate: float, td_errors: list[Array]
) -> tuple[Learner, Array]:
    steps, state = optimizer(settings, rate).update(grads, learner.optimizer_state, learner.params)
    stepped: Any = optax.apply_updates(learner.params, steps)
    return Learner(stepped, learner.target_params, state), jnp.concatenate(td_errors)


def _shared_out(batch: Batch) -> Batch:
    """Spread over the devices, and filled up to even shares with samples of no weight."""
    spare = whole_shares(len(batch.action)) - len(batch.action)
    return spread(
        jax.tree.map(lambda x: jnp.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1)), gathered(batch))
    )
