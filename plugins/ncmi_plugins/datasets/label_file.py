"""A folder of images and a table that labels them."""

from pathlib import Path

from ncmi_audit.contracts import Settings, Split
from ncmi_audit.toolkit import split_name, subfolders, usual_split
from ncmi_plugins.datasets.files import (
    TABLE_SUFFIXES,
    as_text,
    file_reader,
    find_images,
    find_shards,
    has_class_folders,
    label_tables,
)
from ncmi_plugins.datasets.label_table import Images, labelled_by_table


def _locate(path: Path, settings: Settings) -> tuple[Path, list[Path]]:
    """The folder of images, and the tables that might label it."""
    if path.is_dir():
        return path, [settings.labels] if settings.labels else label_tables(path)
    namesake = path.with_suffix("")
    return namesake if namesake.is_dir() else path.parent, [path]


def _other_splits(folder: Path) -> set[str]:
    beside = [path for path in subfolders(folder.parent) if usual_split(path.name)]
    return {path.name.lower() for path in beside if not (path.samefile(folder) or (folder / path.name).is_dir())}


class LabelFileLoader:
    """A folder of images with a CSV, TSV, .xlsx, .jsonl or `name index` file of labels."""

    def accepts(self, path: Path, settings: Settings) -> bool:
        if not path.is_dir():
            return path.suffix.lower() in TABLE_SUFFIXES
        if settings.labels:
            return True
        tabled = not has_class_folders(path) and any(find_images(path)) and label_tables(path)
        return bool(tabled) and not find_shards(path, ".parquet")

    def load(self, path: Path, settings: Settings) -> dict[str, Split]:
        folder, tables = _locate(path, settings)
        files = list(find_images(folder))
        whole = folder.absolute()
        images = Images(
            str(folder), whole.name, _other_splits(whole), list(map(as_text, files)), file_reader(folder, files)
        )
        splits = labelled_by_table(images, {str(table): table for table in tables}, settings)
        return {name or as_text(split_name(path)): split for name, split in splits.items()}
