"""How many cores a worker may use."""

import os
from collections import Counter
from collections.abc import Iterable


def allowed_cores() -> list[int]:
    """The numbers of the cores that Slurm, taskset or a container lets this process run on."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def own_cores(neighbours: Iterable[list[int]] = ()) -> int:
    """`neighbours` are the allowed cores of the host's other workers. A core is split among those that may use it."""
    from dask.system import cpu_count  # which also heeds a container's quota

    mine = allowed_cores()
    others = Counter(core for cores in neighbours for core in cores)
    share = sum(1 / (1 + others[core]) for core in mine) / len(mine)
    return max(1, round(share * cpu_count()))
