import threading

import jax
import jax.numpy as jnp
import pytest

from dialac_jax import batch_sizes
from dialac_jax.workers import Errand, run_errands


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(batch_sizes, "usable_cores", lambda: [0, 1])
    monkeypatch.setenv("DIALAC_BATCH_SIZES", "cpu")


def test_errands_meet_and_keep_the_callers_precision():
    meeting, dtypes = threading.Barrier(2, timeout=60), []

    def work(advance):
        meeting.wait()
        dtypes.append(jnp.ones(1).dtype)

    with jax.enable_x64(True):
        run_errands([Errand("", 1, work)] * 2, side_by_side=True)
    assert dtypes == [jnp.float64] * 2


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failure_stops_the_errand_beside_it(error):
    has_begun, finished = threading.Event(), []

    def long(advance):
        has_begun.set()
        for _ in range(6000):
            advance(0)
            threading.Event().wait(0.01)
        finished.append("long")

    def failing(advance):
        has_begun.wait(60)
        raise error

    with pytest.raises(error):
        run_errands([Errand("", 1, long), Errand("", 1, failing)], side_by_side=True)
    assert not finished


def test_a_users_environment_stays_in_the_callers_thread():
    threads = []
    errand = Errand("", 1, lambda advance: threads.append(threading.current_thread()))
    run_errands([errand] * 2, side_by_side=False)
    assert threads == [threading.current_thread()] * 2
