"""Where an export goes: one Parquet file, or numbered files in a folder, on a disk or on an object store."""

import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from stores.errors import InputError, Pool5Error
from stores.files import StrPath, atomic_path

FILE_BYTES = 1 << 30  # of each file in a folder
_OTHER_FORMAT = re.compile(r"\.(csv|tsv|jsonl?|arrow|feather|h5|np[yz]|xlsx)$", re.IGNORECASE)


class Written(NamedTuple):
    """The files of an export, with their rows and bytes in all."""

    files: list[str]
    rows: int
    bytes: int


class Target:
    """The place that `--out` names. No file appears there until all are written.

    In a folder, the files are named after `label`, and replace only the files of an earlier export with that label.
    """

    def __init__(self, out: StrPath, label: str, store: Path) -> None:
        out = os.fspath(out)
        self._is_remote = "://" in out
        self._out = out.rstrip("/") if self._is_remote else os.path.abspath(os.path.expanduser(out))
        self._label = label
        self._is_one_file = out.lower().endswith((".parquet", ".pq")) and not os.path.isdir(self._out)
        if not self._is_one_file and _OTHER_FORMAT.search(out):
            raise InputError(f"An export is Parquet, and --out is {out}. Give FILE.parquet, a folder or s3://PREFIX.")
        if not self._is_remote and Path(self._out).resolve().is_relative_to(store.resolve()):
            raise InputError(f"{out} is inside the store. Give --out another place.")
        if not self._is_one_file and os.path.isfile(self._out):
            raise InputError(f"{out} is a file. Give --out FILE.parquet, a folder or s3://PREFIX.")
        protocol = out.partition("://")[0] if self._is_remote else "file"
        try:
            self._file_system = fsspec.filesystem(protocol)
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot open {out}: {error}. For s3://, install pool5 with its [s3] extra.") from None

    def write(self, schema: pa.Schema, tables: Iterable[pa.Table]) -> Written:
        names: list[str] = []
        rows = 0
        size = 0
        tables = chain([schema.empty_table()], tables)  # so that even an export of no rows has a file
        with ExitStack() as unfinished:
            for name, named_tables in groupby(self._with_file_names(tables), key=itemgetter(0)):
                names.append(name)
                with self._opened(name, unfinished) as file:
                    rows += _write_parquet(file, schema, (table for _, table in named_tables))
                    size += file.tell()
        if not self._is_one_file:
            self._delete_others(names)
        return Written(names, rows, size)

    def _with_file_names(self, tables: Iterable[pa.Table]) -> Iterator[tuple[str, pa.Table]]:
        total_bytes = 0
        for table in tables:
            numbered = f"{self._out}/{self._label}-{total_bytes // FILE_BYTES:05d}.parquet"
            yield self._out if self._is_one_file else numbered, table
            total_bytes += table.nbytes

    @contextmanager
    def _opened(self, name: str, unfinished: ExitStack) -> Iterator[Any]:
        """Open a file that takes its name only when `unfinished` exits with no error."""
        if not self._is_remote:
            temporary = unfinished.enter_context(atomic_path(Path(name)))
            with pa.OSFile(os.fsencode(temporary), "w") as file:
                yield file
            return
        with self._explaining_upload_errors():
            file = self._file_system.open(name, "wb", autocommit=False)
            unfinished.push(lambda error_type, *_: self._finish(file, is_whole=error_type is None))
            with file:
                yield file

    def _finish(self, upload: Any, is_whole: bool) -> None:
        if is_whole:
            with self._explaining_upload_errors():
                upload.commit()
        else:
            with suppress(Exception):  # the object store may be what failed
                upload.discard()

    @contextmanager
    def _explaining_upload_errors(self) -> Iterator[None]:
        try:
            yield
        except Pool5Error:
            raise
        except Exception as error:  # each object store's client has its own errors
            if isinstance(error, FileNotFoundError) and error.errno:  # a file of the feature store's own
                raise
            raise Pool5Error(
                f"Cannot write to {self._out}: {error}. Check the address and your credentials."
            ) from error

    def _delete_others(self, names: list[str]) -> None:
        """Delete the further files that an earlier export with the same label had."""
        own = re.compile(rf"{re.escape(self._label)}-[0-9]{{5,}}\.parquet")
        written = set(map(os.path.basename, names))
        self._file_system.invalidate_cache()
        for path in self._file_system.ls(self._out, detail=False):
            name = os.path.basename(path)
            if own.fullmatch(name) and name not in written:
                self._file_system.rm_file(path)


def _encoding_options(schema: pa.Schema) -> dict[str, object]:
    """Vectors and scores are written plain, as they do not compress. Only flat columns get statistics."""
    flat = []
    tag_texts = []
    for field in schema:
        if not pa.types.is_list(field.type):
            flat.append(field.name)
        elif pa.types.is_struct(field.type.value_type):
            tag_texts += [f"{field.name}.list.element.label", f"{field.name}.list.element.mid"]
    compressed = flat + tag_texts
    return {"compression": dict.fromkeys(compressed, "snappy"), "use_dictionary": compressed, "write_statistics": flat}


def _write_parquet(file: Any, schema: pa.Schema, tables: Iterable[pa.Table]) -> int:
    """Write each table in another thread while the next is made. Return the number of rows."""
    rows = 0
    writing: Future | None = None
    with pq.ParquetWriter(file, schema, **_encoding_options(schema)) as writer, ThreadPoolExecutor(1) as pool:
        for table in tables:
            if not len(table):
                continue
            if writing:
                writing.result()
            writing = pool.submit(writer.write_table, table)
            rows += len(table)
        if writing:
            writing.result()
    return rows
