"""Trains a Flax network with LayerNorm on gymnax's Breakout-MinAtar, and gives it the full report.

    pip install ".[gymnax]"
    python examples/minatar_flax.py

The last lines of `main` are all that dialac_jax asks for. The rest is a small Q-learner without
replay, which stands for your own training code.
"""

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax

import dialac_jax as dx

ENVS, STEPS, MINIBATCHES, DISCOUNT, TRACE_DECAY = 64, 32, 8, 0.99, 0.65


class Network(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, obs):
        x = nn.relu(nn.LayerNorm()(nn.Conv(16, (3, 3), padding="VALID")(obs)))
        x = nn.relu(nn.LayerNorm()(nn.Dense(128)(x.ravel())))
        return nn.Dense(self.actions)(x)


def train(network, env, env_params, rounds):
    q_values = jax.vmap(network.apply, (None, 0))
    optimizer = optax.adam(optax.linear_schedule(1e-3, 0, rounds * MINIBATCHES))

    @jax.jit
    def collect(params, games, key, epsilon):
        def act(games, key):
            obs, state = games
            explore_key, action_key, step_key = jax.random.split(key, 3)
            q = q_values(params, obs)
            random = jax.random.randint(action_key, (ENVS,), 0, network.actions)
            action = jnp.where(
                jax.random.bernoulli(explore_key, epsilon, (ENVS,)), random, q.argmax(1)
            )
            step = jax.vmap(env.step, (0, 0, 0, None))
            following, state, reward, lost, timed_out, _ = step(
                jax.random.split(step_key, ENVS), state, action, env_params
            )
            return (following, state), (obs, action, reward, lost | timed_out, q.max(1))

        def look_back(future, step):
            reward, ended, value = step
            target = reward + DISCOUNT * ~ended * future
            return TRACE_DECAY * target + (1 - TRACE_DECAY) * value, target

        games, (obs, actions, *outcomes) = jax.lax.scan(act, games, jax.random.split(key, STEPS))
        last_obs, _ = games
        last_value = q_values(params, last_obs).max(1)
        _, targets = jax.lax.scan(look_back, last_value, outcomes, reverse=True)
        return games, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (obs, actions, targets))

    @jax.jit
    def learn(params, optimizer_state, samples, rows):
        obs, actions, targets = (x[rows] for x in samples)

        def loss(params):
            return optax.l2_loss(
                q_values(params, obs)[jnp.arange(len(obs)), actions], targets
            ).mean()

        steps, optimizer_state = optimizer.update(jax.grad(loss)(params), optimizer_state)
        return optax.apply_updates(params, steps), optimizer_state

    init_key, reset_key, key = jax.random.split(jax.random.key(0), 3)
    games = jax.vmap(env.reset, (0, None))(jax.random.split(reset_key, ENVS), env_params)
    params = network.init(init_key, jnp.zeros(env.obs_shape))
    optimizer_state = optimizer.init(params)
    for done in range(rounds):
        key, play_key, order_key = jax.random.split(key, 3)
        games, samples = collect(params, games, play_key, max(0.05, 1 - 10 * done / rounds))
        for rows in jax.random.permutation(order_key, ENVS * STEPS).reshape(MINIBATCHES, -1):
            params, optimizer_state = learn(params, optimizer_state, samples, rows)
    return params


def main(rounds=500, config="default"):
    env, env_params = gymnax.make("Breakout-MinAtar")
    network = Network(env.num_actions)
    agent = dx.Agent(network.apply, train(network, env, env_params, rounds), name="layernorm")
    results = dx.evaluate(agent, (env, env_params), config=config)
    print(f"{results.summary}\n\nReport: {results.report}")
    return results


if __name__ == "__main__":
    main()
