"""Parquet files in the Hugging Face layout."""

import json
import tempfile
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from ncmi_audit.contracts import Settings, Split
from ncmi_audit.errors import AuditError, brief, listing
from ncmi_audit.toolkit import PathIndex, name_key, shards_by_split, usable_splits
from ncmi_plugins.datasets.files import IMAGE_SUFFIXES, as_text, file_reader, find_images, find_shards
from ncmi_plugins.datasets.labels import LABEL_NAMES, encode, pick, wanted_columns


class ImageColumn:
    """Random access to a column that Parquet reads only by row group: each group is copied to disk when first met.

    `linked` reads an image that the file gives only by its path. No file stays open, since there may be thousands.
    """

    def __init__(self, groups: list[tuple[Path, int, int]], column: str, linked: Callable[[str], bytes]) -> None:
        self._column = column
        self._groups = groups
        self._linked = linked
        self._starts = np.cumsum([0, *(rows for *_, rows in groups)]).tolist()
        self._spans = np.full((self._starts[-1], 2), -1)
        self._paths: dict[int, str] = {}
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115  it lives as long as the column
        self._lock = threading.Lock()

    def _copy(self, place: int) -> None:
        import pyarrow.parquet as pq

        path, group, _ = self._groups[place]
        self._spool.seek(0, 2)
        with _reading(path), pq.ParquetFile(path) as file:
            batches = file.iter_batches(256, [group], [self._column], use_threads=False)
            cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
            for row, cell in enumerate(cells, self._starts[place]):
                content = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
                if isinstance(content, str):
                    self._paths[row] = content
                start = self._spool.tell()
                self._spans[row] = start, self._spool.write(content if isinstance(content, bytes) else b"")

    def read(self, index: int) -> bytes:
        with self._lock:
            if self._spans[index, 0] < 0:
                self._copy(bisect_right(self._starts, index) - 1)
            self._spool.seek(self._spans[index, 0])
            content = self._spool.read(self._spans[index, 1])
        return self._linked(self._paths[index]) if index in self._paths else content


def _linked_images(root: Path, source: str) -> Callable[[str], bytes]:
    """Only files within the dataset's own folder can be named."""

    @cache
    def listed() -> tuple[PathIndex, Callable[[int], bytes]]:
        files = list(find_images(root))
        return PathIndex(map(as_text, files)), file_reader(root, files)

    def read(name: str) -> bytes:
        index, reader = listed()
        if len(found := index.find(name) or index.find(PureWindowsPath(name).name)) != 1:
            cause = f"{source} names the image {name}, which is {'several files' if found else 'not'} within {root}."
            raise AuditError(cause, "Put the images into that folder under those paths, or embed their bytes.")
        return reader(found[0])

    return read


def _split(paths: list[Path], root: Path, settings: Settings, labelled: bool = True) -> Split:
    import pyarrow as pa
    import pyarrow.parquet as pq

    groups = []
    for path in paths:
        with _reading(path), pq.ParquetFile(path) as file:
            groups += [(path, i, file.metadata.row_group(i).num_rows) for i in range(file.num_row_groups)]
    schema = pq.read_schema(paths[0])
    source = str(paths[0]) + (f" and {len(paths) - 1} more" if paths[1:] else "")
    with _reading(paths[0]):
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})

    def column(name: str) -> list[Any]:
        values = []
        for path in paths:
            with _reading(path), pq.ParquetFile(path) as file:
                if not (table := file.read([name])).num_columns:
                    raise AuditError(
                        f"{path} has no column {name}, unlike {paths[0]}.", "Keep only one dataset's shards."
                    )
                values += table.flatten().column(0).to_pylist()
        return values

    def holds_paths(name: str) -> bool:
        text = schema.field(name).type in (pa.string(), pa.large_string())
        return text and any(str(cell).lower().endswith(IMAGE_SUFFIXES) for cell in column(name)[:1])

    def names_of(name: str) -> list[str] | None:
        return features[name].get("names") if isinstance(features.get(name), dict) else None

    def members(name: str) -> list[str]:
        kind = schema.field(name).type
        return [member.name for member in kind] if pa.types.is_struct(kind) else []

    pictures = [f.name for f in schema if "bytes" in members(f.name) or f.type in (pa.binary(), pa.large_binary())]
    pictures = pictures or list(filter(holds_paths, schema.names))
    image = pick("image", settings.image_column, pictures, pictures or schema.names, source)
    if image not in pictures:
        raise AuditError(f"The column {image} of {source} holds no image files.", "Give each image's bytes or path.")
    read = ImageColumn(groups, image, _linked_images(root, source)).read
    ids: list[Any] = [None] * sum(rows for *_, rows in groups)
    if "path" in members(image) or holds_paths(image):
        ids = column(f"{image}.path" if members(image) else image)
    if None in ids or len(set(ids)) < len(ids):
        ids = [f"{row}/{name}" if name else str(row) for row, name in enumerate(ids)]
    if not labelled:
        return Split.unlabelled(source, ids, read)
    typed = [name for name in schema.names if names_of(name) and name not in settings.slice_by]
    likely = typed or [name for name in schema.names if name_key(name) in LABEL_NAMES or name.endswith("_label")]
    label = pick("label", settings.label_column, likely, schema.names, source)
    raw = [value[0] if isinstance(value, list) and len(value) == 1 else value for value in column(label)]
    labels, classes = encode(raw, source)
    if names := names_of(label):
        labels = np.array(raw, np.int64)
        classes = names
        if len(labels) and not 0 <= labels.min() <= labels.max() < len(names):
            raise AuditError(f"{source} has labels outside its {len(names)} class names.", "Check the file.")
    columns: dict[str, Any] = {}
    for wanted, name in wanted_columns(schema.names, settings).items():
        known = dict(enumerate(names_of(name) or []))
        columns[wanted] = ["" if value is None else str(known.get(value, value)) for value in column(name)]
    return Split(source, ids, labels, classes, read, bool(names), columns)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, json.JSONDecodeError) as error:
        raise AuditError(f"{path} cannot be read as Parquet: {brief(error)}", "Download it again.") from None


def _root(path: Path) -> Path:
    """The dataset's folder."""
    folder = path if path.is_dir() else path.parent
    return folder.absolute().parent if path.is_file() and folder.absolute().name == "data" else folder


def _by_split(path: Path) -> dict[str, list[Path]]:
    groups = shards_by_split(find_shards(path, ".parquet"), path)
    for shards in groups.values():
        if len(folders := sorted({str(shard.parent) for shard in shards})) > 1:
            raise AuditError(f"{path} holds several datasets: {listing(folders)}.", "Give one of those folders.")
    return groups


class ParquetLoader:
    """A Parquet file of images or their paths, or a folder of shards named for their splits."""

    def accepts(self, path: Path, settings: Settings) -> bool:
        return self.accepts_unlabelled(path) and not (settings.labels and path.is_dir())

    def accepts_unlabelled(self, path: Path) -> bool:
        return bool(find_shards(path, ".parquet"))

    def load(self, path: Path, settings: Settings) -> dict[str, Split]:
        def named(name: str, shards: list[Path]) -> dict[str, Split]:
            return {name: _split(shards, _root(path), settings)}

        return usable_splits({name: partial(named, name, shards) for name, shards in _by_split(path).items()}, settings)

    def load_unlabelled(self, path: Path, settings: Settings) -> Split:
        return _split(find_shards(path, ".parquet"), _root(path), settings, labelled=False)
