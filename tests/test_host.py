import psutil
import pytest

from dialac_jax.host import free_memory


@pytest.mark.parametrize(
    ("listing", "limit", "no_limit"),
    [
        ("0::/job/step", "job/memory.max", ("job/step/memory.max", "max")),
        (
            "4:memory:/job/step\n1:cpu:/",
            "memory/job/step/memory.limit_in_bytes",
            ("memory/memory.limit_in_bytes", 2**63 - 4096),
        ),
    ],
)
def test_a_jobs_memory_limit_counts_as_well_as_the_hosts(tmp_path, listing, limit, no_limit):
    assert free_memory(tmp_path) == pytest.approx(psutil.virtual_memory().available, rel=0.5)
    contents = {
        "proc/self/cgroup": listing,
        f"sys/fs/cgroup/{limit}": psutil.Process().memory_info().rss + 10**8,
        f"sys/fs/cgroup/{no_limit[0]}": no_limit[1],
    }
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert free_memory(tmp_path) == pytest.approx(10**8, rel=0.2)
