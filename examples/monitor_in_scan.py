"""The monitor inside your own `lax.scan`: here it watches a replay that is blurred from step 60."""

import jax
import jax.numpy as jnp

import dialac_jax as dx

policy = dx.load_policy("Seaquest")
play = {"max_steps": 100, "keep_obs": True, "measure": None}
clean = dx.rollout(policy, episodes=16, purpose="calibration", **play)
monitor = dx.calibrate(policy, clean.obs, false_alarm_rate=0.1)
blur = dx.shifts.blur(uint8=True)


@jax.jit
def watch(monitor, policy, episode):
    def step(state, obs):
        seen = jnp.where(state.step >= 60, blur(jax.random.key(0), policy, obs).obs, obs / 255)
        return dx.detection.update(monitor, policy, state, seen)

    return jax.lax.scan(step, dx.detection.init(monitor, policy), episode)


state, scores = watch(monitor, policy, dx.rollout(policy, episodes=1, **play).obs[0])
print(dx.detection.verdict(monitor, state))
