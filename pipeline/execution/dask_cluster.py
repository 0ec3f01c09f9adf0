"""Getting a Dask client: for the user's scheduler, or for a new cluster on this machine."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from distributed import Client, LocalCluster

from pipeline.execution.cores import own_cores
from pipeline.execution.processes import PACKAGE_ROOT
from pipeline.execution.worker import tasks_at_once
from stores.errors import InputError, Pool5Error

CONNECT_SECONDS = 15
LOOPBACK = "127.0.0.1"
LOG_TAIL = 2000  # characters of a failed worker's log that are shown


@contextmanager
def connect(address: str) -> Iterator[Client]:
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from None
    with client:
        yield client


@contextmanager
def start_local_cluster(workers: int, device: str | None) -> Iterator[Client]:
    """A scheduler in this process, and workers that `dask worker` starts.

    LocalCluster's own workers would be multiprocessing children, which run the user's script again.
    """
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="pool5-", ignore_cleanup_errors=True))
        cluster = stack.enter_context(
            LocalCluster(
                n_workers=0,
                host=LOOPBACK,
                dashboard_address=f"{LOOPBACK}:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
            )
        )
        gpus = assign_gpus(workers, device)
        threads = tasks_at_once(on_gpu=any(gpus), cores=max(1, own_cores() // workers))
        command = _worker_command(cluster.scheduler_address, threads, scratch)
        log_path = Path(scratch, "log")
        log = stack.enter_context(log_path.open("w"))
        processes = []
        for gpu in gpus:
            process = subprocess.Popen(command, env=_environment(gpu), stdout=log, stderr=log, start_new_session=True)
            stack.callback(kill_process_group, process)
            processes.append(process)

        client = stack.enter_context(Client(cluster, set_as_default=False))
        while len(client.nthreads()) < workers:
            if any(process.poll() is not None for process in processes):
                raise Pool5Error(f"A Dask worker could not start:\n{log_path.read_text()[-LOG_TAIL:]}")
            time.sleep(0.05)
        yield client


def assign_gpus(workers: int, device: str | None) -> list[str]:
    """CUDA_VISIBLE_DEVICES for each worker. The GPUs are dealt out in turn, and "" means the CPU."""
    if device == "cpu":
        return [""] * workers
    from pipeline.networks.device import usable_gpus

    gpu_count = usable_gpus()
    if not gpu_count:
        return [""] * workers
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:gpu_count] if visible else [str(number) for number in range(gpu_count)]
    return [names[worker % len(names)] for worker in range(workers)]


def _worker_command(scheduler: str, threads: int, scratch: str) -> list[str]:
    return [
        *(sys.executable, "-P", "-m", "dask", "worker", scheduler),
        *("--host", LOOPBACK),
        *("--dashboard-address", f"{LOOPBACK}:0", "--no-dashboard"),
        *("--nthreads", str(threads)),
        *("--memory-limit", "0"),
        *("--death-timeout", "30"),
        *("--local-directory", scratch),
    ]


def _environment(gpu: str) -> dict[str, str]:
    python_path = [str(PACKAGE_ROOT)]
    if inherited := os.environ.get("PYTHONPATH"):
        python_path.append(inherited)
    return os.environ | {"CUDA_VISIBLE_DEVICES": gpu, "PYTHONPATH": os.pathsep.join(python_path)}


def kill_process_group(process: subprocess.Popen) -> None:
    """Kill a `dask worker` command and the worker that it supervises. Nothing that they hold needs saving."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
