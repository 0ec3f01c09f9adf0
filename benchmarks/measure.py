"""Running a command in a process of its own, for its time and its peak memory."""

import resource
import subprocess
import sys
import time


def timed(label, *arguments):
    started, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.run(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    seconds, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    peak = next(int(line.split()[1]) for line in output.splitlines() if line.startswith("VmHWM"))
    print(f"{label}: {seconds:.2f} s ({cpu:.2f} s of CPU), {peak / 1000:.0f} MB at most", flush=True)
    return output


def command(*arguments, before=""):
    """`pool5 ...`, followed by its own peak memory."""
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read())); import cli; cli.main()"
    return "-c", before + report, *arguments
