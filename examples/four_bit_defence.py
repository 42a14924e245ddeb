"""A defence is a function around an agent: here a bundled one sees only 16 shades of grey.

    python examples/four_bit_defence.py

Rounding has no gradient, so G is zero and gradient attacks find nothing to follow. That is no
proof of robustness, and the report says so. `dx.attacks.worst_case` sees through the rounding.
"""

import jax.numpy as jnp

import dialac_jax as dx

policy = dx.load_policy("RoadRunner-vanilla")


def four_bit(obs):
    return policy(jnp.round(15 * obs) / 15)


def main(config="default"):
    results = dx.evaluate(four_bit, "RoadRunner", config=config)
    print(results.episodes.query("mode == 'closed_loop'").groupby("condition").score.mean())
    print(f"Report: {results.report}")
    return results


if __name__ == "__main__":
    main()
