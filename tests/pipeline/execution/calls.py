"""Functions for worker processes to run. They are apart from the tests, whose imports take seconds."""

import os
import signal


def add_up(parent, count):
    os.pwrite(parent.memory, b"%d" % count, 0)
    return sum(parent.double(number) for number in range(count))


def fail(parent, how):
    if how == "raise":
        raise ValueError("no")
    os.kill(os.getpid(), signal.SIGKILL)


def count_then_fail(parent, count):
    for number in range(count):
        os.pwrite(parent.memory, b"%d" % number, 0)
        yield number
    fail(parent, "raise")
