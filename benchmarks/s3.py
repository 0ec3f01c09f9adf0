"""Objects a second through `read()` alone, from a stand-in for S3 in another process.

With --serve FOLDER, it serves that folder's files as s3://crawl/ until Ctrl-C, and prints the variables that point a
whole run at it.
"""

import multiprocessing
import os
import random
import signal
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import click

from pipeline.execution.plan import plan
from pipeline.inputs.find import find
from pipeline.inputs.read import read
from pipeline.items import File

URL = "s3://crawl"
FILES_A_CALL = 512


def _serve(objects, latency, connection):
    from benchmarks.s3_server import S3Server  # here, so that the reader still has its own imports to pay for

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with S3Server({f"crawl/{key}": data for key, data in objects.items()}, latency) as server:
        connection.send(server.environment)
        while connection.recv():
            connection.send(server.requests.total())


@contextmanager
def serving(objects, latency=0.05):
    """Serve bytes by key at URL. Gives the variables for a client, and a call that counts the requests so far."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=_serve, args=(objects, latency, theirs), daemon=True)
    process.start()
    theirs.close()

    def count_requests():
        ours.send(True)
        return ours.recv()

    try:
        yield ours.recv(), count_requests
    finally:
        process.terminate()
        process.join()


@contextmanager
def stopwatch():
    """Gives an object whose `seconds` and `cpu_seconds` are set when the block ends."""
    times = SimpleNamespace()
    started = time.perf_counter()
    cpu_started = time.process_time()
    yield times
    times.seconds = time.perf_counter() - started
    times.cpu_seconds = time.process_time() - cpu_started


def serve_folder(folder, latency):
    objects = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with serving(objects, latency) as (environment, _):
        print("export", *(f"{name}={value}" for name, value in environment.items()))
        print(f"pool5 extract --images {URL}", flush=True)
        signal.pause()


def time_first_object(key, size):
    with stopwatch() as times:
        list(read([File(URL, key, size, mtime=0, stamp=0)]))
    print(f"first object, with the imports: {times.seconds:.2f} s, and {times.cpu_seconds:.2f} s of CPU")


def time_listing():
    """Returns the files."""
    with stopwatch() as times:
        tasks = plan(None, find([URL], Path("store")), [], ()).tasks()
        files = [file for task in tasks for file in task.files]
    print(f"listing: {len(files) / times.seconds:,.0f} objects/s")
    return files


def time_reading(files, count_requests):
    requests_before = count_requests()
    count = 0
    with stopwatch() as times:
        for start in range(0, len(files), FILES_A_CALL):
            count += sum(bool(item.data) for item in read(files[start : start + FILES_A_CALL]))
    assert count == len(files), f"{len(files) - count} objects were lost"
    requests = count_requests() - requests_before
    print(
        f"read, {FILES_A_CALL} files a call: {count / times.seconds:,.0f} objects/s; "
        f"{1e3 * times.cpu_seconds / count:.2f} ms of CPU and {requests / count:.2f} requests each"
    )


@click.command(help=__doc__)
@click.option("--count", default=4096, show_default=True)
@click.option("--kilobytes", default=71, show_default=True)
@click.option("--latency", default=0.05, show_default=True, help="In seconds.")
@click.option("--serve", "folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(count, kilobytes, latency, folder):
    if folder:
        serve_folder(folder, latency)
        return
    data = b"\xff\xd8\xff" + random.Random(0).randbytes(1000 * kilobytes)  # it starts as a JPEG does
    objects = {f"{number:09d}.jpg": data for number in range(count)}
    with serving(objects, latency) as (environment, count_requests):
        os.environ.update(environment)
        time_first_object(min(objects), len(data))
        files = time_listing()
        time_reading(files, count_requests)


if __name__ == "__main__":
    main()
