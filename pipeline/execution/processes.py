"""Worker processes, which do everything that takes Python for each image.

In threads that work would take the GIL from the threads that feed the GPU, and a decoder's crash would end every
run that met the file. `multiprocessing` will not do: it imports the user's script again, and a Dask worker may not
use it. So one small program imports the pipeline once and forks each worker process on request.
"""

import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from pipeline.decoding.shared import memory_file
from pipeline.execution.preload import preload
from stores.errors import Pool5Error

PROGRAM = f"from {__name__} import serve; serve()"
ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # Arrow's own takes a gigabyte ahead, which defeats the guard's limits
    # Keep freed memory for the next batch of files: faulting in fresh pages costs more than reading them.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
NICENESS = 5  # the feeding threads come first, but other jobs on the host cannot starve these
NUMBER = struct.Struct("q")
RETURN, RAISE, ASK = range(3)


class Died(Exception):
    """A worker process ended in the middle of a call."""

    def __init__(self, status: int) -> None:
        super().__init__(signal.Signals(-status).name if status < 0 else f"status {status}")
        self.signal = -status


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # download scripts often set a default timeout
    return pair


class Processes:
    """Starts worker processes. However this process ends, its socket closes and they are killed."""

    def __init__(self) -> None:
        path = os.pathsep.join([*map(str, sys.path), str(Path(__file__).parents[2])])
        self._socket, theirs = _socket_pair()
        self._lock, self._is_used = threading.Lock(), False
        self.common_memory = memory_file()  # shared with all of them
        with theirs:
            self._program = subprocess.Popen(
                [sys.executable, "-P", "-c", PROGRAM],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | ENVIRONMENT | {"PYTHONPATH": path},
                process_group=0,  # Ctrl-C is for the parent
            )

    def start(self) -> "Child":
        self._is_used = True
        ours, theirs = _socket_pair()
        memory = memory_file()
        with ours, theirs:
            try:
                pid = self._request(0, [theirs.fileno(), memory, self.common_memory])
            except BaseException:
                os.close(memory)
                raise
            return Child(Connection(ours.detach()), memory, partial(self._request, pid, []))

    def _request(self, pid: int, descriptors: list[int]) -> int:
        """With descriptors, fork a process and give its id. Without, end that process and give its exit status."""
        with self._lock, suppress(OSError, struct.error):
            socket.send_fds(self._socket, [NUMBER.pack(pid)], descriptors)
            return NUMBER.unpack(self._socket.recv(NUMBER.size))[0]
        raise Pool5Error("The worker processes have ended. See any message above.")

    def abort(self) -> None:
        """Make every call fail now, even one whose decoder is stuck."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._socket.fileno() < 0:
            return
        self.abort()
        if not self._is_used:
            self._program.kill()  # it may still be importing
        self._program.wait()
        self._socket.close()
        os.close(self.common_memory)


class Child:
    """One worker process, for one thread at a time."""

    def __init__(self, connection: Connection, memory: int, end: Callable[[], int]) -> None:
        self._connection, self._end = connection, end
        self.memory = memory  # the descriptor of the file that it shares with us

    def call(self, function: Callable, *arguments: Any, services: object = None) -> Any:
        """Run `function(parent, *arguments)` there. What it calls on `parent` is called on `services` here."""
        message: Any = function, arguments
        while True:
            try:
                self._connection.send(message)
                kind, value = self._connection.recv()
            except (EOFError, OSError):
                raise Died(self._end()) from None
            if kind == RETURN:
                return value
            if kind == RAISE:
                raise value
            name, asked = value
            message = getattr(services, name)(*asked)

    def close(self) -> None:
        self._connection.close()
        os.close(self.memory)


class Parent:
    """In a worker process: the shared files, and the methods of the caller's `services`."""

    def __init__(self, connection: Connection, memory: int, common_memory: int) -> None:
        self._connection, self.memory, self.common_memory = connection, memory, common_memory

    def __getattr__(self, name: str) -> Callable:
        def ask(*arguments: Any) -> Any:
            self._connection.send((ASK, (name, arguments)))
            return self._connection.recv()

        return ask


def serve() -> None:
    """The program that forks."""
    os.nice(NICENESS)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to all, and the parent must wind up first
    preload()
    requests, children = socket.socket(fileno=0), set[int]()

    def end(pid: int) -> int:
        os.kill(pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    with suppress(ConnectionError, struct.error):  # until the parent has gone
        while True:
            message, descriptors, *_ = socket.recv_fds(requests, NUMBER.size, 3)
            (pid,) = NUMBER.unpack(message)
            if pid:
                children.remove(pid)
                requests.send(NUMBER.pack(end(pid)))
                continue
            if not (pid := os.fork()):
                os.dup2(os.open(os.devnull, os.O_RDONLY), requests.fileno())
                _answer_calls(Connection(descriptors[0]), *descriptors[1:])
            children.add(pid)
            for descriptor in descriptors:
                os.close(descriptor)
            requests.send(NUMBER.pack(pid))
    for pid in children:
        os.kill(pid, signal.SIGKILL)  # all at once, so that none goes on writing while another is reaped
    for pid in children:
        end(pid)
    os._exit(0)  # tearing the interpreter down would keep the parent waiting


def _answer_calls(connection: Connection, memory: int, common_memory: int) -> NoReturn:
    parent = Parent(connection, memory, common_memory)
    try:
        while True:
            function, arguments = connection.recv()
            try:
                answer = RETURN, function(parent, *arguments)
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                answer = RAISE, error
            connection.send(answer)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)
