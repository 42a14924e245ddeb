"""`probe` beside PyTorch on the dueling Nature network, and a gradient in and out of `lax.scan`."""

from functools import partial

import jax
import jax.numpy as jnp
import torch
from jax import lax

import dialac_jax as dx
from benchmarks.common import (
    TORCH_DEVICE,
    Way,
    nature_policy,
    played_states,
    side_by_side,
    torch_twin,
)
from benchmarks.figures import record
from dialac_jax.devices import on_cpu

BATCH_SIZES = (8, 16, 32, 64, 128) if on_cpu() else (32, 2048)
MATRIX_SIDE = 1024 if on_cpu() else 8192
SCAN_LENGTH, CALLS_A_TURN = 20, 16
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


def in_a_row(call, items):
    """A brief call would mostly meet the other side's cache, and its threads still spinning."""

    def turn():
        for _ in range(CALLS_A_TURN):
            jax.block_until_ready(call())

    return Way(turn, items * CALLS_A_TURN)


def torch_ways(policy, states):
    """Each batch size, in each of PyTorch's two memory layouts."""
    for layout in (torch.contiguous_format, torch.channels_last):
        model = torch_twin(policy).to(memory_format=layout)
        for size in BATCH_SIZES:
            batch = torch.tensor(states[:size], device=TORCH_DEVICE)
            batch = batch.contiguous(memory_format=layout)
            yield in_a_row(partial(torch_probe, model, batch), size)


def ascend(policy, states):
    return states + 1e-4 * jax.vmap(lambda s: dx.gradients(policy, s).loss)(states)


@jax.jit
def ascend_in_scan(policy, states):
    return lax.scan(lambda s, _: (ascend(policy, s), None), states, length=SCAN_LENGTH)[0]


def probe_rows(policy, states):
    probe, work = jax.jit(jax.vmap(dx.probe, (None, 0))), "`probe` states"
    ours = [in_a_row(partial(probe, policy, jnp.asarray(states[:n])), n) for n in BATCH_SIZES]
    # On a GPU, PyTorch's convolutions round to TF32 unless told not to. Ours never do.
    for rounds in (False,) if on_cpu() else (False, True):
        torch.backends.cudnn.allow_tf32 = rounds
        peer = "PyTorch in TF32" if rounds else "PyTorch"
        yield side_by_side(work, ours, peer, torch_ways(policy, states))

    matrix = jax.random.normal(jax.random.key(0), (MATRIX_SIDE, MATRIX_SIDE))
    product = jax.jit(lambda x: jnp.matmul(x, x, precision="highest"))
    limit = in_a_row(partial(product, matrix), 2 * MATRIX_SIDE**3 / PROBE_FLOPS)
    yield side_by_side(work, ours, "The rate of large matrix products", [limit])

    batch = jnp.asarray(states[:32])
    inside = Way(partial(ascend_in_scan, policy, batch), 32 * SCAN_LENGTH)
    outside = in_a_row(partial(jax.jit(ascend), policy, batch), 32)
    yield side_by_side("Gradients in `lax.scan`", [inside], "Ours outside it", [outside])


if __name__ == "__main__":
    policy = nature_policy()
    record("gradients", probe_rows(policy, played_states(policy, max(BATCH_SIZES))), "torch")
