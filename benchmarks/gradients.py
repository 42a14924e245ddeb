"""`probe` beside PyTorch on the dueling Nature network, and a gradient in and out of `lax.scan`."""

import jax
import jax.numpy as jnp
import torch
from jax import lax

import dialac_jax as dx
from benchmarks.common import (
    TORCH_DEVICE,
    best,
    nature_policy,
    played_states,
    print_machine,
    rate,
    torch_twin,
)
from dialac_jax.devices import on_cpu

BATCH_SIZES = (8, 16, 32, 64, 128) if on_cpu() else (32, 1024, 4096)
MATRIX_SIDE = 1024 if on_cpu() else 8192
SCAN_LENGTH = 20
PROBE_FLOPS = 43.8e6  # Q and its input gradient, with both streams.


def torch_probe(model, states):
    states = states.detach().requires_grad_()
    q = model(states)
    best_q, action = q.max(1)
    loss = torch.nn.functional.cross_entropy(q, action, reduction="none")
    (gradient,) = torch.autograd.grad(loss.sum(), states)
    result = q, action, loss, best_q - q.mean(1), gradient.flatten(1).norm(dim=1)
    if states.is_cuda:
        torch.cuda.synchronize()
    return result


def torch_rates(policy, states):
    """For each batch size, in the better of PyTorch's two memory layouts."""
    rates = dict.fromkeys(BATCH_SIZES, 0)
    for layout in (torch.contiguous_format, torch.channels_last):
        model = torch_twin(policy).to(memory_format=layout)
        for size in BATCH_SIZES:
            batch = torch.tensor(states[:size], device=TORCH_DEVICE).contiguous(
                memory_format=layout
            )
            rates[size] = max(rates[size], rate(lambda: torch_probe(model, batch), size, 0.3))
    return rates


def ascend(policy, states):
    return states + 1e-4 * jax.vmap(lambda s: dx.gradients(policy, s).loss)(states)


@jax.jit
def ascend_in_scan(policy, states):
    return lax.scan(lambda s, _: (ascend(policy, s), None), states, length=SCAN_LENGTH)[0]


def main():
    print_machine("torch")
    policy = nature_policy()
    states, probe = played_states(policy, max(BATCH_SIZES)), jax.jit(jax.vmap(dx.probe, (None, 0)))
    ours = {}
    for size in BATCH_SIZES:
        batch = jnp.asarray(states[:size])
        ours[size] = rate(lambda: probe(policy, batch), size)
    # On a GPU, PyTorch's convolutions round to TF32 unless told not to. Ours never do.
    for rounds in (False,) if on_cpu() else (False, True):
        torch.backends.cudnn.allow_tf32 = rounds
        theirs = torch_rates(policy, states)
        print(
            f"probe, states a second: ours {best(ours)[1]}, PyTorch in "
            f"{'TF32' if rounds else 'float32'} {best(theirs)[1]}: "
            f"{best(ours)[0] / best(theirs)[0]:.2f} times; at batch 32, {ours[32] / theirs[32]:.2f}"
        )

    matrix = jax.random.normal(jax.random.key(0), (MATRIX_SIDE, MATRIX_SIDE))
    product = jax.jit(lambda x: jnp.matmul(x, x, precision="highest"))
    flops = rate(lambda: product(matrix), 2 * MATRIX_SIDE**3)
    limit = flops / PROBE_FLOPS
    print(
        f"matrix products run at {flops / 1e9:.0f} GFLOP/s, a limit of {limit:,.0f}: "
        f"ours is {best(ours)[0] / limit:.0%} of it"
    )

    batch, alone = jnp.asarray(states[:32]), jax.jit(ascend)
    outside = rate(lambda: alone(policy, batch), 32)
    inside = rate(lambda: ascend_in_scan(policy, batch), 32 * SCAN_LENGTH)
    print(
        f"gradients a second at batch 32: {outside:,.0f} alone, {inside:,.0f} in lax.scan: "
        f"{inside / outside:.2f} times"
    )


if __name__ == "__main__":
    main()
