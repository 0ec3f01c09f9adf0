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

    def requests():
        ours.send(True)
        return ours.recv()

    try:
        yield ours.recv(), requests
    finally:
        process.terminate()
        process.join()


def _measure(files, requests):
    before, start, cpu = requests(), time.perf_counter(), time.process_time()
    count = 0
    for at in range(0, len(files), FILES_A_CALL):
        count += sum(bool(item.data) for item in read(files[at : at + FILES_A_CALL]))
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    assert count == len(files), f"{len(files) - count} objects were lost"
    each = (requests() - before) / count
    return f"{count / seconds:,.0f} objects/s; {1e3 * cpu / count:.2f} ms of CPU and {each:.2f} requests each"


@click.command(help=__doc__)
@click.option("--count", default=4096, show_default=True)
@click.option("--kilobytes", default=71, show_default=True)
@click.option("--latency", default=0.05, show_default=True, help="In seconds.")
@click.option("--serve", "folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(count, kilobytes, latency, folder):
    if folder:
        objects = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    else:
        data = b"\xff\xd8\xff" + random.Random(0).randbytes(1000 * kilobytes)
        objects = {f"{number:09d}.jpg": data for number in range(count)}
    with serving(objects, latency) as (environment, requests):
        if folder:
            print("export", *(f"{name}={value}" for name, value in environment.items()))
            print(f"pool5 extract --images {URL}", flush=True)
            signal.pause()
        os.environ.update(environment)
        start, cpu = time.perf_counter(), time.process_time()
        list(read([File(URL, min(objects), len(data), 0, 0)]))
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        print(f"first object, with the imports: {seconds:.2f} s, and {cpu:.2f} s of CPU")
        start = time.perf_counter()
        files = [file for task in plan(None, find([URL], Path("store")), [], ()).tasks() for file in task.files]
        print(f"listing: {len(files) / (time.perf_counter() - start):,.0f} objects/s")
        print(f"read, {FILES_A_CALL} files a call: {_measure(files, requests)}")


if __name__ == "__main__":
    main()
