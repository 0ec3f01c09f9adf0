"""How many cores a worker may use."""

import os
from collections import Counter
from collections.abc import Iterable


def allowed_cores() -> list[int]:
    """The numbers of the cores that Slurm, taskset or a container lets this process run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def own_cores(neighbours: Iterable[list[int]] = ()) -> int:
    """This process's share of the cores. `neighbours` has the allowed cores of each other worker on the host."""
    from dask.system import cpu_count  # which also heeds a container's quota

    mine = allowed_cores()
    other_users = Counter(core for cores in neighbours for core in cores)
    share_of_each = [1 / (1 + other_users[core]) for core in mine]
    mean_share = sum(share_of_each) / len(mine)
    return max(1, round(mean_share * cpu_count()))
