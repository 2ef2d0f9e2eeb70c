"""Turns whatever the user gave as `train`, `val` or `test` into a `Table`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_rl.chat.parts import is_pixels, read_picture
from lit_rl.chat.schemas import without_nulls
from lit_rl.data.formats.csv_files import read_csv
from lit_rl.data.formats.json_files import read_json, read_json_lines
from lit_rl.data.formats.text_files import check_expansion, open_bytes, read_lines
from lit_rl.data.pictures import USUAL_COLUMNS, has_picture_parts
from lit_rl.data.table import NumberedRows, Row, Table
from lit_rl.data.tasks import TASKS
from lit_rl.errors import LitRLError, did_you_mean, import_extra, require, warn
from lit_rl.runs import store
from lit_rl.types import Sample

Data = str | Iterable[Any] | Path  # jsonargparse tries these in order, and would save anything as a Path's text.

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
SPLIT_NAMES = {"train": ("train",), "val": ("validation", "val", "valid", "dev"), "test": ("test",)}
DATA_SET = re.compile(r"(?P<name>[^:@]+)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
AS_PROMPTS = 'A list of prompts that all end like file names is written [{"prompt": ...}].'
# A file's rows may take this many times its size in memory, or else this many bytes. A CSV repeats its header in each.
MAX_GROWTH, ALWAYS_HELD = 1000, 512 * 2**20


def read_table(data: Data, stage: str, wanted: Sequence[str] = ()) -> Table:
    """Read every row of a built-in task, a file, a list of files, a data set (`name[:config][@split]`), or an object.

    A file or a data set's folder may be a URL, and `*` in a file's name or path stands for all that match.
    The `stage` picks the split. The columns `wanted` for the prompt tell a table's header from a title above it.
    """
    if isinstance(data, Mapping):
        data = _pick_split(data, SPLIT_NAMES[stage], f"The {stage} data")
    if isinstance(data, list | tuple) and data:
        if all(map(names_file, data)):
            return _read_files(data, stage, wanted)
        _warn_of_files(data, stage)
    if not isinstance(data, str | Path):
        return read_rows(data, stage)
    if data in TASKS:
        return Table(f"The task {data!r}", enumerate(TASKS[str(data)](stage), 1))
    try:
        if store.is_remote(data):
            place, split = re.fullmatch(r"(.*?)(@[^/.]*)?", str(data), re.DOTALL).groups("")  # type: ignore[union-attr]
            data = f"{store.local(place) if '*' in place else store.fetch(place)}{split}"
        path = Path(data).expanduser()
        if path.is_file():
            return _read_file(path, wanted)
        if "*" in str(path) and (names := store.matches(str(path))):
            return _read_files(names, stage, wanted)
        rows = _object_rows(_load_data_set(str(data)), stage)
        return Table(str(data), enumerate(rows, 1), folder=path if path.is_dir() else Path())
    except OSError as error:
        raise LitRLError(f"{data} can't be read: {error}") from error
    except MemoryError:
        raise LitRLError(f"{data} does not fit in memory, where all rows are held. Use a part of it.") from None


def read_rows(rows: Iterable[Any], stage: str) -> Table:
    """Read rows that are in memory already. Text among them is a prompt, even if it looks like a file's name."""
    return Table(f"The {stage} data", enumerate(_object_rows(rows, stage), 1), convert=_plain_row)


def names_file(item: Any) -> bool:
    return isinstance(item, str | Path) and store.plain_name(item).lower().removesuffix(".gz").endswith(SUFFIXES)


def _warn_of_files(items: Sequence[Any], stage: str) -> None:
    for name in filter(names_file, items):
        with suppress(OSError, RuntimeError):  # A prompt may be too long for a path, or start with ~.
            if Path(name).expanduser().is_file():
                other = next(item for item in items if not names_file(item))
                warn(
                    f"The {stage} data names the file {name}, but is taken for a list of prompts, since {other!r:.80} "
                    f"has no data file's suffix ({', '.join(SUFFIXES)})."
                )
                return


def _read_files(names: Sequence[str | Path], stage: str, wanted: Sequence[str]) -> Table:
    for name in names:
        try:
            if not (store.matches(str(name)) if "*" in str(name) else store.outline(name).exists()):
                raise LitRLError(f"{_missing(str(name))} {AS_PROMPTS}")
        except (OSError, RuntimeError) as error:
            raise LitRLError(f"{name!s:.200} can't be read: {error!s:.80}. {AS_PROMPTS}") from None
    table = read_table(names[0], stage, wanted)
    for name in names[1:]:
        table.extend(read_table(name, stage, wanted))
    return table


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_file(path: Path, wanted: Sequence[str]) -> Table:
    check_expansion(path)
    rows: NumberedRows
    unit = "line"
    match suffix := _suffix(path):
        case ".jsonl" | ".ndjson":
            rows, unit = read_json_lines(path, wanted)
        case ".json":
            rows, unit = read_json(path, wanted)
        case ".csv" | ".tsv":
            rows = read_csv(path, wanted, "," if suffix == ".csv" else "\t")
        case ".txt":
            column = wanted[0] if wanted else "prompt"
            rows = ((place, {column: line.rstrip()}) for place, line in enumerate(read_lines(path), 1) if line.strip())
        case ".parquet":
            rows, unit = enumerate(_parquet_rows(path), 1), "row"
        case _:
            raise LitRLError(f"The format of {path} is unknown. Save it as one of {', '.join(SUFFIXES)} (.gz is fine).")
    max_bytes = max(ALWAYS_HELD, MAX_GROWTH * path.stat().st_size)
    return Table(str(path), rows, unit, text_cells=suffix in (".csv", ".tsv"), max_bytes=max_bytes, folder=path.parent)


def _parquet_rows(path: Path) -> Iterator[Row]:
    arrow, parquet = import_extra("pyarrow", "data"), import_extra("pyarrow.parquet", "data")
    try:
        with open_bytes(path) as file:
            for batch in parquet.ParquetFile(file).iter_batches(batch_size=1024):
                yield from _arrow_rows(batch)
    except (arrow.ArrowException, EOFError) as error:
        raise LitRLError(f"{path} is not a whole Parquet file ({error}). Write or fetch it again.") from None


def _load_data_set(given: str) -> Any:
    """Load a folder or a hub data set, with all its splits unless its name picks one."""
    parts = DATA_SET.fullmatch(given)
    name, config, split = parts.groups() if parts and not Path(given).is_dir() else (given, None, None)
    path = Path(name).expanduser()
    on_hub = HUB_NAME.fullmatch(name) and _suffix(path) not in SUFFIXES and not path.parent.is_dir()
    if not given or not (on_hub or path.is_dir()):
        raise _missing(given)
    datasets = import_extra("datasets", "data")
    try:
        if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
            saved = datasets.load_from_disk(str(path))
            return _pick_split(saved, [split], given) if split and isinstance(saved, Mapping) else saved
        return datasets.load_dataset(name if on_hub else str(path), config, split=split)
    except Exception as error:  # The hub's client, the network and each format's reader raise their own.
        raise LitRLError(
            f"{given} is not a file, and loading it as a data set failed: {str(error).strip():.400}\n"
            "A data set is written name[:config][@split], as in openai/gsm8k:main@test."
        ) from error


def _missing(given: str) -> LitRLError:
    path = store.local(given)
    neighbours = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = did_you_mean(path.name, [*neighbours, *TASKS])
    others = "" if path.suffix else f" The built-in tasks are {', '.join(TASKS)}, and a hub data set is owner/name."
    return LitRLError(f"There is no file {given!r} (looked in {path.parent.resolve()}).{hint}{others}")


def _pick_split(splits: Mapping[str, Any], names: Sequence[str], what: str) -> Any:
    for name in names:
        if name in splits:
            return splits[name]
    raise LitRLError(
        f"{what} has no split {names[0]!r}, only {', '.join(map(str, splits))}. "
        "Choose one, as in owner/name@test, or give a list of rows."
    )


def _object_rows(data: Any, stage: str) -> Iterator[Any]:
    if isinstance(data, Mapping):
        data = _pick_split(data, SPLIT_NAMES[stage], f"The {stage} data")
    require(
        isinstance(data, Sized) and not isinstance(data, str | bytes),
        f"The {stage} data is a {type(data).__name__}, but rows are shuffled and counted. Give a list or a Dataset.",
    )
    if hasattr(data, "with_format"):  # A datasets.Dataset is many times quicker to read in batches.
        for batch in data.with_format("arrow").iter(batch_size=1024):
            yield from _arrow_rows(batch)
    elif hasattr(data, "iloc"):  # A loop over a pandas table would give the columns' names.
        data = data.astype(object).where(data.notna(), None)
        yield from data.to_dict("records") if data.ndim == 2 else data
    else:
        yield from data


def _arrow_rows(batch: Any) -> list[Row]:
    """Return a batch's rows, without the nulls that Arrow gives each tool call for the others' arguments."""
    rows = batch.to_pylist()
    for column in (field.name for field in batch.schema if "arguments: struct" in str(field.type)):
        for row in rows:
            row[column] = without_nulls(row[column])
    return rows


def _plain_row(row: Any) -> Any:
    if isinstance(row, Sample):
        row = {"id": row.id, "prompt": row.prompt, "references": list(row.references), **row.metadata}
    elif hasattr(row, "model_dump"):  # eval-protocol's rows are pydantic models.
        row = row.model_dump()
    shows = isinstance(row, dict) and (row.keys() & USUAL_COLUMNS or any(map(has_picture_parts, row.values())))
    return _with_pictures(row) if shows else row


def _with_pictures(value: Any, key: Any = None, depth: int = 6) -> Any:
    """Make a `Picture` of each PIL image in a picture's column or part. Pickling the row would keep its raw pixels."""
    if depth and isinstance(value, dict):
        return {name: _with_pictures(item, name, depth - 1) for name, item in value.items()}
    if depth and isinstance(value, list):
        return [_with_pictures(item, key, depth - 1) for item in value]
    return read_picture(value) if key in USUAL_COLUMNS and is_pixels(value) else value
