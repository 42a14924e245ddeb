"""A user's own Flax or ONNX network beside a `Policy`, and gymnax beside a hand-written scan."""

import functools
import tempfile
from pathlib import Path

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import onnx

import dialac_jax as dx
from benchmarks.common import alternating, played_states
from benchmarks.figures import record
from examples.minatar_flax import Network as MinAtarNetwork

KEY = jax.random.key(0)
ATTACKS = {name: getattr(dx.attacks, name)() for name in ("fgsm", "pgd", "nesterov")}


class Nature(nn.Module):
    """As a user would write it."""

    actions: int
    padding: str = "VALID"
    layer_norm: bool = False

    @nn.compact
    def __call__(self, obs):
        x = obs.transpose(1, 2, 0)
        for features, size, stride in dx.Architecture().convolutions:
            x = nn.Conv(features, (size, size), stride, padding=self.padding)(x)
            x = nn.relu(nn.LayerNorm()(x) if self.layer_norm else x)
        return nn.Dense(self.actions)(nn.relu(nn.Dense(512)(x.ravel())))


def flax_agent(network, seed=0):
    return dx.Agent(network.apply, network.init(jax.random.key(seed), jnp.zeros((4, 84, 84))))


def onnx_policy(policy):
    """The same plain network, in the nodes and the layout that PyTorch's exporters write."""
    own, nodes, weights = jax.device_get(policy.params), [], {}

    def add(operator, *constants, **attributes):
        names = [f"w{len(weights) + i}" for i in range(len(constants))]
        weights.update(zip(names, constants, strict=True))
        inputs, outputs = [f"x{len(nodes)}", *names], [f"x{len(nodes) + 1}"]
        nodes.append(onnx.helper.make_node(operator, inputs, outputs, **attributes))

    for i, (*_, stride) in enumerate(policy.architecture.convolutions):
        layer = own[f"conv{i}"]
        add("Conv", layer["kernel"].transpose(3, 2, 0, 1), layer["bias"], strides=(stride, stride))
        add("Relu")
    hidden, out = own["advantage0"], own["advantage_out"]
    channels_first = hidden["kernel"].reshape(7, 7, 64, -1).transpose(3, 2, 0, 1).reshape(512, -1)
    add("Flatten")
    add("Gemm", channels_first, hidden["bias"], transB=1)
    add("Relu")
    add("Gemm", out["kernel"].T, out["bias"], transB=1)
    ends = ("x0", (1, *policy.obs_shape)), (f"x{len(nodes)}", (1, policy.actions))
    source, result = ([onnx.helper.make_tensor_value_info(name, 1, shape)] for name, shape in ends)
    tensors = [onnx.numpy_helper.from_array(x, name) for name, x in weights.items()]
    model = onnx.helper.make_model(onnx.helper.make_graph(nodes, "nature", source, result, tensors))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, "nature.onnx"))
        return dx.load_policy(Path(folder, "nature.onnx"), policy.game, input_scale=1)


def attacks():
    policy = dx.new_policy(KEY, dx.Architecture(head="plain"), actions=10, game="TimePilot")
    states = played_states(policy, 1024)
    imported = onnx_policy(policy)
    np.testing.assert_allclose(imported(states[0]), policy(states[0]), atol=1e-5)
    for name, count in (("fgsm", 64), ("fgsm", 1024), ("pgd", 16), ("pgd", 256), ("nesterov", 32)):
        run = functools.partial(dx.attacks.run, ATTACKS[name], KEY, states=states[:count])
        agents = policy, flax_agent(Nature(10)), imported
        ours, flax, read = alternating(*(functools.partial(run, agent) for agent in agents))
        yield {
            "`dx.attacks.run`": f"`{name}`, {count:,} states",
            "`Policy`": 1000 * ours,
            "Flax, over that": flax / ours,
            "ONNX, over that": read / ours,
        }


def by_hand(network, env, env_params, episodes, steps):
    """What a user would write: ε-greedy play with `probe`, and the rewards of each first game."""

    def play_one(params, key):
        def step(carry, key):
            obs, state, live = carry
            explore_key, action_key, step_key = jax.random.split(key, 3)
            probed = dx.probe(functools.partial(network.apply, params), obs)
            random = jax.random.randint(action_key, (), 0, network.actions)
            action = jnp.where(jax.random.bernoulli(explore_key, 0.01), random, probed.action)
            obs, state, reward, lost, timed_out, _ = env.step(step_key, state, action, env_params)
            return (obs, state, live & ~lost & ~timed_out), (probed, action, reward * live, live)

        reset_key, key = jax.random.split(key)
        first = (*env.reset(reset_key, env_params), True)
        return jax.lax.scan(step, first, jax.random.split(key, steps))[1]

    play = jax.jit(
        lambda params: jax.vmap(play_one, (None, 0))(params, jax.random.split(KEY, episodes))
    )
    return lambda params: jax.device_get(play(params))


def rollouts():
    # No game of Freeway ends early, so both sides play every step.
    env, env_params = gymnax.make("Freeway-MinAtar")
    network = MinAtarNetwork(env.num_actions)
    params = network.init(KEY, jnp.zeros(env.obs_shape))
    agent = dx.Agent(network.apply, params)
    for episodes, steps in ((8, 200), (8, 2500), (64, 1000), (1024, 200)):
        rollout = functools.partial(
            dx.rollout, agent, (env, env_params), episodes=episodes, max_steps=steps
        )
        assert np.all(rollout().steps == steps)
        scan, ours = alternating(
            functools.partial(by_hand(network, env, env_params, episodes, steps), params), rollout
        )
        yield {
            "episodes × steps": f"{episodes:,} × {steps:,}",
            "by hand": 1000 * scan,
            "`dx.rollout`": 1000 * ours,
            "ratio": ours / scan,
        }


if __name__ == "__main__":
    record("own agents", attacks(), "flax")
    record("own environments", rollouts(), "flax", "gymnax")
