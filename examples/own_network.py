"""Your own Flax network under `jit`, `vmap` and `grad`. Any differentiable function is a policy."""

import functools

import flax.linen as nn
import jax

import dialac_jax as dx

network = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(3)])
states = jax.random.normal(jax.random.key(0), (64, 8))
params = network.init(jax.random.key(1), states[0])


@jax.jit
def probe_all(params):
    q_fn = functools.partial(network.apply, params)
    return jax.vmap(functools.partial(dx.probe, q_fn))(states)


p = probe_all(params)
print(f"Spearman ρ of Ω and G: {dx.spearman(p.advantage, p.grad_norm):.2f}")

# G is differentiable in the weights, so it can be a penalty in your own loss.
grads = jax.grad(lambda params: probe_all(params).grad_norm.mean())(params)
flatter = jax.tree.map(lambda weight, grad: weight - 0.1 * grad, params, grads)
print(f"Mean G: {p.grad_norm.mean():.3f}, then {probe_all(flatter).grad_norm.mean():.3f}")

q_fn = functools.partial(network.apply, params)
out = dx.attacks.run(dx.attacks.minimal_l2(), jax.random.key(2), q_fn, states)
print(f"minimal_l2 flipped {out.flipped.mean():.0%} at a mean distance of {out.l2.mean():.2f}")
