"""Worker processes, which do everything that takes Python for each image.

In threads that work would take the GIL from the threads that feed the GPU, and a decoder's crash would end every
run that met the file. `multiprocessing` will not do: it imports the user's script again, and a Dask worker may not
use it. So a small fork server imports the pipeline once, and forks each worker process on request.

`ProcessLauncher` and `WorkerProcess` are used in the feeding process. `serve` is the fork server, and `ParentProxy`
and `_answer_calls` run in the worker processes.
"""

import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from pipeline.decoding.shared import memory_file
from pipeline.execution.imports import import_worker_modules
from stores.errors import Pool5Error

PROGRAM = f"from {__name__} import serve; serve()"
PACKAGE_ROOT = Path(__file__).parents[2]  # the folder that holds `pipeline`
ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # Arrow's own takes a gigabyte ahead, which defeats the guard's limits
    # Keep freed memory for the next batch of files: faulting in fresh pages costs more than reading them.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
NICENESS = 5  # the feeding threads come first, but other jobs on the host cannot starve these

# The fork server takes one number and answers with one. FORK gets a new process's id, and an id gets its exit status.
NUMBER = struct.Struct("q")
FORK = 0
FORK_DESCRIPTORS = 3  # sent with FORK: the process's connection, its own memory file, and the common one

# A worker process sends pairs of one of these kinds and a value.
RETURN, RAISE, REQUEST = range(3)


class ProcessDied(Exception):
    """A worker process ended in the middle of a call."""

    def __init__(self, status: int) -> None:
        super().__init__(signal.Signals(-status).name if status < 0 else f"status {status}")
        self.signal = -status


class ProcessLauncher:
    """Starts worker processes through the fork server, which kills them when this process ends in any way."""

    def __init__(self) -> None:
        self.common_memory = memory_file()  # shared with every worker process
        self._lock = threading.Lock()
        self._has_forked = False
        self._socket, server_socket = _socket_pair()
        python_path = os.pathsep.join([*map(str, sys.path), str(PACKAGE_ROOT)])
        with server_socket:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-c", PROGRAM],
                stdin=server_socket.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | ENVIRONMENT | {"PYTHONPATH": python_path},
                process_group=0,  # Ctrl-C is for the parent
            )

    def start(self) -> "WorkerProcess":
        self._has_forked = True
        ours, theirs = _socket_pair()
        memory = memory_file()
        with ours, theirs:
            try:
                pid = self._ask_server(FORK, [theirs.fileno(), memory, self.common_memory])
            except BaseException:
                os.close(memory)
                raise
            return WorkerProcess(Connection(ours.detach()), memory, kill=partial(self._ask_server, pid, []))

    def _ask_server(self, number: int, descriptors: list[int]) -> int:
        with self._lock, suppress(OSError, struct.error):
            socket.send_fds(self._socket, [NUMBER.pack(number)], descriptors)
            return NUMBER.unpack(self._socket.recv(NUMBER.size))[0]
        raise Pool5Error("The worker processes have ended. See any message above.")

    def abort(self) -> None:
        """Make every call fail now, even one whose decoder is stuck."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        is_closed = self._socket.fileno() < 0
        if is_closed:
            return
        self.abort()
        if not self._has_forked:
            self._server.kill()  # it may still be importing
        self._server.wait()
        self._socket.close()
        os.close(self.common_memory)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # download scripts often set a default timeout
    return pair


class WorkerProcess:
    """Calls functions in one worker process. Only one thread may use it at a time."""

    def __init__(self, connection: Connection, memory: int, kill: Callable[[], int]) -> None:
        self.memory = memory  # the descriptor of the memory file that only this process shares with us
        self._connection = connection
        self._kill = kill  # it returns the exit status

    def call(self, function: Callable, *arguments: Any, services: object = None) -> Any:
        """Run `function(parent, *arguments)` there. What it calls on `parent` is called on `services` here."""
        kind, value = self._exchange((function, arguments))
        while kind == REQUEST:
            method, method_arguments = value
            kind, value = self._exchange(getattr(services, method)(*method_arguments))
        return value

    def iterate(self, function: Callable, *arguments: Any) -> Iterator:
        """Loop over `function(parent, *arguments)` there. Each value is made only when it is asked for."""
        kind, value = self._exchange((_send_each, (function, *arguments)))
        while kind == REQUEST:
            _, (result,) = value
            yield result
            kind, value = self._exchange(None)

    def _exchange(self, message: object) -> tuple[int, Any]:
        try:
            self._connection.send(message)
            kind, value = self._connection.recv()
        except (EOFError, OSError):
            raise ProcessDied(self._kill()) from None
        if kind == RAISE:
            raise value
        return kind, value

    def close(self) -> None:
        self._connection.close()
        os.close(self.memory)


def serve() -> None:
    """The fork server's main function."""
    os.nice(NICENESS)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to all, and the parent must wind up first
    import_worker_modules()
    requests = socket.socket(fileno=0)
    children: set[int] = set()
    with suppress(ConnectionError, struct.error):  # until the parent has gone
        while True:
            message, descriptors, *_ = socket.recv_fds(requests, NUMBER.size, FORK_DESCRIPTORS)
            (number,) = NUMBER.unpack(message)
            if number == FORK:
                answer = _fork(requests, descriptors)
                children.add(answer)
            else:
                children.remove(number)
                answer = _kill(number)
            requests.send(NUMBER.pack(answer))
    for pid in children:
        os.kill(pid, signal.SIGKILL)  # all at once, so that none goes on writing while another is reaped
    for pid in children:
        os.waitpid(pid, 0)
    os._exit(0)  # tearing the interpreter down would keep the parent waiting


def _fork(requests: socket.socket, descriptors: list[int]) -> int:
    pid = os.fork()
    if pid == 0:
        os.dup2(os.open(os.devnull, os.O_RDONLY), requests.fileno())  # only the server keeps its socket open
        connection, memory, common_memory = descriptors
        _answer_calls(Connection(connection), memory, common_memory)
    for descriptor in descriptors:
        os.close(descriptor)
    return pid


def _kill(pid: int) -> int:
    """Returns the process's exit status, which is its own if it had ended already."""
    os.kill(pid, signal.SIGKILL)
    _, status = os.waitpid(pid, 0)
    return os.waitstatus_to_exitcode(status)


class ParentProxy:
    """A worker process's view of the feeding process: the shared memory, and the methods of the caller's `services`."""

    def __init__(self, connection: Connection, memory: int, common_memory: int) -> None:
        self._connection = connection
        self.memory = memory
        self.common_memory = common_memory

    def __getattr__(self, method: str) -> Callable:
        def request(*arguments: Any) -> Any:
            self._connection.send((REQUEST, (method, arguments)))
            return self._connection.recv()

        return request


def _send_each(parent: ParentProxy, function: Callable, *arguments: Any) -> None:
    """The worker process's half of `WorkerProcess.iterate`."""
    for result in function(parent, *arguments):
        parent.take(result)


def _answer_calls(connection: Connection, memory: int, common_memory: int) -> NoReturn:
    """A worker process's main function."""
    parent = ParentProxy(connection, memory, common_memory)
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
