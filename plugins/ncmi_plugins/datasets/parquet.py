"""Parquet files in the Hugging Face layout."""

import json
import tempfile
import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ncmi_audit.contracts import Settings, Split
from ncmi_audit.errors import AuditError, brief
from ncmi_audit.toolkit import SPLIT_NAMES, name_key, split_name, subfolders, visible
from ncmi_plugins.datasets.labels import LABEL_NAMES, encode, pick, wanted_columns


def _shards(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".parquet" else []
    for folder in (path, path / "data"):  # a dataset repository keeps them in data/
        if found := sorted(file for file in folder.glob("*.parquet") if visible(file.name)):
            return found
    return []


class ImageColumn:
    """Random access to a column that Parquet reads only by row group: each group is copied to disk when first met."""

    def __init__(self, files: list[Any], column: str) -> None:
        self._column = column
        self._groups = [(file, group) for file in files for group in range(file.num_row_groups)]
        sizes = [file.metadata.row_group(group).num_rows for file, group in self._groups]
        self._starts = np.cumsum([0, *sizes]).tolist()
        self._spans = np.full((self._starts[-1], 2), -1)
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115  it lives as long as the column
        self._lock = threading.Lock()

    def _copy(self, place: int) -> None:
        file, group = self._groups[place]
        row = self._starts[place]
        self._spool.seek(0, 2)
        for batch in file.iter_batches(256, [group], [self._column], use_threads=False):
            for cell in batch.column(0).to_pylist():
                start = self._spool.tell()
                self._spans[row] = start, self._spool.write((cell["bytes"] if isinstance(cell, dict) else cell) or b"")
                row += 1

    def read(self, index: int) -> bytes:
        with self._lock:
            if self._spans[index, 0] < 0:
                self._copy(bisect_right(self._starts, index) - 1)
            self._spool.seek(self._spans[index, 0])
            return self._spool.read(self._spans[index, 1])


def _split(paths: list[Path], settings: Settings, labelled: bool = True) -> Split:
    import pyarrow as pa
    import pyarrow.parquet as pq

    files = [pq.ParquetFile(path) for path in paths]
    schema = files[0].schema_arrow
    source = str(paths[0]) + (f" and {len(paths) - 1} more" if paths[1:] else "")
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})

    def column(name: str) -> list[Any]:
        return [value for file in files for value in file.read([name]).flatten().column(0).to_pylist()]

    def names_of(name: str) -> list[str] | None:
        return features[name].get("names") if isinstance(features.get(name), dict) else None

    def members(name: str) -> list[str]:
        kind = schema.field(name).type
        return [member.name for member in kind] if pa.types.is_struct(kind) else []

    pictures = [f.name for f in schema if "bytes" in members(f.name) or f.type in (pa.binary(), pa.large_binary())]
    image = pick("image", settings.image_column, pictures, pictures or schema.names, source)
    if image not in pictures:
        raise AuditError(f"The column {image} of {source} holds no image files.", "Embed each image's bytes.")
    count = sum(file.metadata.num_rows for file in files)
    ids: list[Any] = column(f"{image}.path") if "path" in members(image) else [None] * count
    if None in ids or len(set(ids)) < len(ids):
        ids = [f"{row}/{name}" if name else str(row) for row, name in enumerate(ids)]
    if not labelled:
        return Split.unlabelled(source, ids, ImageColumn(files, image).read)
    typed = [name for name in schema.names if names_of(name) and name not in settings.slice_by]
    likely = typed or [name for name in schema.names if name_key(name) in LABEL_NAMES or name.endswith("_label")]
    label = pick("label", settings.label_column, likely, schema.names, source)
    raw = column(label)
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
    return Split(source, ids, labels, classes, ImageColumn(files, image).read, bool(names), columns)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, json.JSONDecodeError) as error:
        raise AuditError(f"{path} cannot be read as Parquet: {brief(error)}", "Download it again.") from None


class ParquetLoader:
    """A Parquet file with embedded images, or a folder of shards named for their splits."""

    def accepts(self, path: Path, settings: Settings) -> bool:
        return self.accepts_unlabelled(path)

    def accepts_unlabelled(self, path: Path) -> bool:
        return bool(_shards(path)) and not (path.is_dir() and len(subfolders(path)) > 1)

    def load(self, path: Path, settings: Settings) -> dict[str, Split]:
        groups: dict[str, list[Path]] = {}
        for shard in _shards(path):
            name = split_name(shard)
            groups.setdefault(name if name in SPLIT_NAMES else split_name(path), []).append(shard)
        with _reading(path):
            return {name: _split(shards, settings) for name, shards in groups.items()}

    def load_unlabelled(self, path: Path, settings: Settings) -> Split:
        with _reading(path):
            return _split(_shards(path), settings, labelled=False)
