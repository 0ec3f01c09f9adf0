"""Where an export goes: one Parquet file, or numbered files in a folder, on a disk or on an object store."""

import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from stores.errors import InputError, Pool5Error
from stores.files import StrPath, atomic_path

FILE_BYTES = 1 << 30  # in a folder


class Target:
    """No file appears until all are written. In a folder, the files of each `label` replace only each other."""

    def __init__(self, out: StrPath, label: str, store: Path) -> None:
        out = os.fspath(out)
        self._is_remote = "://" in out
        self._out = out.rstrip("/") if self._is_remote else os.path.abspath(os.path.expanduser(out))
        self._label = label
        self._is_one_file = out.lower().endswith((".parquet", ".pq")) and not os.path.isdir(self._out)
        if not self._is_one_file and re.search(r"(?i)\.(csv|tsv|jsonl?|arrow|feather|h5|np[yz]|xlsx)$", out):
            raise InputError(f"An export is Parquet, and --out is {out}. Give FILE.parquet, a folder or s3://PREFIX.")
        if not self._is_remote and Path(self._out).resolve().is_relative_to(store.resolve()):
            raise InputError(f"{out} is inside the store. Give --out another place.")
        if not self._is_one_file and os.path.isfile(self._out):
            raise InputError(f"{out} is a file. Give --out FILE.parquet, a folder or s3://PREFIX.")
        try:
            self._system = fsspec.filesystem(out.partition("://")[0] if self._is_remote else "file")
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot open {out}: {error}. For s3://, install pool5 with its [s3] extra.") from None

    def write(self, schema: pa.Schema, tables: Iterable[pa.Table]) -> tuple[list[str], int, int]:
        """Returns the files' names, and their rows and bytes in all."""
        names: list[str] = []
        rows = size = 0
        with ExitStack() as unfinished:
            for number, group in groupby(self._numbered(chain([schema.empty_table()], tables)), lambda pair: pair[0]):
                names.append(self._out if self._is_one_file else f"{self._out}/{self._label}-{number:05d}.parquet")
                with self._opened(names[-1], unfinished) as file:
                    rows += _write(file, schema, (table for _, table in group))
                    size += file.tell()
        if not self._is_one_file:
            self._delete_others(names)
        return names, rows, size

    def _numbered(self, tables: Iterable[pa.Table]) -> Iterator[tuple[int, pa.Table]]:
        total = 0
        for table in tables:
            yield 0 if self._is_one_file else total // FILE_BYTES, table
            total += table.nbytes

    @contextmanager
    def _opened(self, name: str, unfinished: ExitStack) -> Iterator[Any]:
        """The file takes its name when `unfinished` ends well."""
        if not self._is_remote:
            with pa.OSFile(os.fsencode(unfinished.enter_context(atomic_path(Path(name)))), "w") as file:
                yield file
            return
        with self._naming_the_remedy():
            file = self._system.open(name, "wb", autocommit=False)
            unfinished.push(lambda failure, *_: self._finish(file, failure is None))
            with file:
                yield file

    def _finish(self, upload: Any, is_whole: bool) -> None:
        if is_whole:
            with self._naming_the_remedy():
                upload.commit()
        else:
            with suppress(Exception):  # the store may be what failed
                upload.discard()

    @contextmanager
    def _naming_the_remedy(self) -> Iterator[None]:
        try:
            yield
        except Pool5Error:
            raise
        except Exception as error:  # each store's client has its own errors
            if isinstance(error, FileNotFoundError) and error.errno:  # a file of the feature store's own
                raise
            raise Pool5Error(
                f"Cannot write to {self._out}: {error}. Check the address and your credentials."
            ) from error

    def _delete_others(self, names: list[str]) -> None:
        """An earlier export with the same label may have had more files."""
        own = re.compile(rf"{re.escape(self._label)}-[0-9]{{5,}}\.parquet")
        written = set(map(os.path.basename, names))
        self._system.invalidate_cache()
        for path in self._system.ls(self._out, detail=False):
            if own.fullmatch(name := os.path.basename(path)) and name not in written:
                self._system.rm_file(path)


def _write(file: Any, schema: pa.Schema, tables: Iterable[pa.Table]) -> int:
    """Each table is encoded while the next is made. Vectors are written plain, as they do not compress."""
    vectors = {field.name for field in schema if field.type == pa.list_(pa.float32())}
    flat = [field.name for field in schema if not pa.types.is_list(field.type)]
    tags = [field.name for field in schema if field.name not in {*flat, *vectors}]
    texts = flat + [f"{name}.list.element.{part}" for name in tags for part in ("label", "mid")]
    options = {"compression": dict.fromkeys(texts, "snappy"), "use_dictionary": texts, "write_statistics": flat}
    rows = 0
    writing: Future | None = None
    with pq.ParquetWriter(file, schema, **options) as writer, ThreadPoolExecutor(1) as pool:
        for table in filter(len, tables):
            if writing:
                writing.result()
            writing = pool.submit(writer.write_table, table)
            rows += len(table)
        if writing:
            writing.result()
    return rows
