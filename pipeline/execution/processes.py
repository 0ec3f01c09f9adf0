"""Child processes for the decoding that is done on the CPU, a file at a time.

In threads that work would take the GIL and the cores from the threads that feed the GPU, and a decoder's
crash would end every run that met the file. `multiprocessing` will not do: it imports the user's script
again, and a Dask worker may not use it.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.decoding import pillow
from pipeline.items import Refusal
from stores.errors import Pool5Error

NICENESS = 5  # the feeding threads come first, but other jobs on the host cannot starve these
CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL}
_HUNG_UP = (ConnectionError, EOFError, pickle.UnpicklingError)


class _Child:
    def __init__(self) -> None:
        path = os.pathsep.join([*map(str, sys.path), str(Path(__file__).parents[2])])
        self._socket, theirs = socket.socketpair()
        for end in (self._socket, theirs):
            end.setblocking(True)  # download scripts often set a default timeout
        self._answers = self._socket.makefile("rb")
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C is for the parent. However that ends, its socket closes and the child exits.
            )

    def ask(self, function: Callable, files: Sequence[bytes], arguments: tuple) -> Any:
        # One system call and no copy, where pickling the files would copy them with the GIL held.
        parts = [pickle.dumps((function, [*map(len, files)], arguments)), *files]
        if (sent := self._socket.sendmsg(parts)) < sum(map(len, parts)):  # a signal came
            self._socket.sendall(b"".join(parts)[sent:])
        return pickle.load(self._answers)

    def end(self, grace: float = 0) -> int:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(grace)
        self.process.kill()
        self._answers.close()
        self._socket.close()
        return self.process.wait()


class Processes:
    """One child for each thread that calls, started on first use."""

    def __init__(self) -> None:
        self._children: dict[int, _Child] = {}
        self._aborted = False

    def map(self, function: Callable, files: Sequence[bytes], *arguments: Any) -> list[Any]:
        """For each of up to 1,000 files, `function(file, *arguments)` or the Refusal that it raised."""
        thread = threading.get_ident()
        if thread not in self._children:
            self._children[thread] = _Child()
        if self._aborted:
            raise Pool5Error("The run has ended.")
        try:
            answer = self._children[thread].ask(function, files, arguments)
        except _HUNG_UP:
            status = self._children.pop(thread).end(grace=5)
            if status == -signal.SIGKILL:
                raise MemoryError("a decoding process was killed") from None
            if -status not in CRASHES or not files:
                raise Pool5Error(f"A decoding process ended with status {status}. See any message above.") from None
            if len(files) == 1:
                return [Refusal(f"crashed the decoder: {signal.Signals(-status).name}", retry=True)]
            return [self.map(function, [file], *arguments)[0] for file in files]
        if isinstance(answer, Exception):
            raise answer
        return answer

    def abort(self) -> None:
        """Make every `map` fail now, even one whose decoder is stuck."""
        self._aborted = True
        for child in list(self._children.values()):
            child.process.kill()

    def close(self) -> None:
        """Call it once no thread is in `map`."""
        while self._children:
            self._children.popitem()[1].end()


def _attempt(function: Callable, file: bytes, arguments: tuple) -> Any:
    try:
        return function(file, *arguments)
    except Refusal as refusal:
        return refusal


def serve() -> None:
    os.nice(NICENESS)
    parent = socket.socket(fileno=0)
    with pillow.settings(), parent.makefile("rb") as requests, suppress(*_HUNG_UP):
        while True:
            function, sizes, arguments = pickle.load(requests)
            files = [requests.read(size) for size in sizes]
            try:
                answer: Any = [_attempt(function, file, arguments) for file in files]
            except Exception as error:  # the parent raises it
                answer = error
            parent.sendall(pickle.dumps(answer, pickle.HIGHEST_PROTOCOL))
