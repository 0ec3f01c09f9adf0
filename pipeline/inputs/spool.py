"""Tables kept in a temporary file, for lists that are too long to hold in memory."""

import os
import tempfile
import weakref
from collections.abc import Iterator

import pyarrow as pa

from stores.errors import Pool5Error


class Spool:
    """An append-only list of tables. Its file has no name, so nothing is left however the process ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = [0]  # where each table starts in the file, and where the last one ends

    def append(self, table: pa.Table) -> None:
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=options) as stream:
            stream.write_table(table.combine_chunks())
        data = memoryview(sink.getvalue())
        self._offsets.append(self._offsets[-1] + len(data))
        try:
            while data:
                written = self._file.write(data)
                data = data[written:]
        except OSError as error:
            raise Pool5Error(
                f"Cannot keep the list of files in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from None

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, number: int) -> pa.Table:
        start, end = self._offsets[number : number + 2]
        data = os.pread(self._file.fileno(), end - start, start)
        return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()

    def __iter__(self) -> Iterator[pa.Table]:
        return (self[number] for number in range(len(self)))
