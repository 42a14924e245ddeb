"""`probe` beside PyTorch on the dueling Nature network, and a gradient in and out of `lax.scan`."""

import jax
import jax.numpy as jnp
import torch
from jax import lax

import dialac_jax as dx
from benchmarks.common import (
    TORCH_DEVICE,
    beside,
    nature_policy,
    played_states,
    rate,
    torch_twin,
)
from benchmarks.figures import record
from dialac_jax.devices import on_cpu

BATCH_SIZES = (8, 16, 32, 64, 128) if on_cpu() else (32, 2048)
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


def probe_rows(policy, states):
    probe, ours = jax.jit(jax.vmap(dx.probe, (None, 0))), {}
    for size in BATCH_SIZES:
        batch = jnp.asarray(states[:size])
        ours[size] = rate(lambda: probe(policy, batch), size)
    # On a GPU, PyTorch's convolutions round to TF32 unless told not to. Ours never do.
    for rounds in (False,) if on_cpu() else (False, True):
        torch.backends.cudnn.allow_tf32 = rounds
        theirs, peer = torch_rates(policy, states), "PyTorch in TF32" if rounds else "PyTorch"
        yield beside("`probe` states", max(ours.values()), peer, max(theirs.values()))
        yield beside("`probe` states at batch 32", ours[32], peer, theirs[32])

    matrix = jax.random.normal(jax.random.key(0), (MATRIX_SIDE, MATRIX_SIDE))
    product = jax.jit(lambda x: jnp.matmul(x, x, precision="highest"))
    limit = rate(lambda: product(matrix), 2 * MATRIX_SIDE**3) / PROBE_FLOPS
    yield beside("`probe` states", max(ours.values()), "The rate of large products", limit)

    batch, alone = jnp.asarray(states[:32]), jax.jit(ascend)
    outside = rate(lambda: alone(policy, batch), 32)
    inside = rate(lambda: ascend_in_scan(policy, batch), 32 * SCAN_LENGTH)
    yield beside("Gradients in `lax.scan`", inside, "Ours outside it", outside)


if __name__ == "__main__":
    policy = nature_policy()
    record("gradients", probe_rows(policy, played_states(policy, max(BATCH_SIZES))), "torch")
