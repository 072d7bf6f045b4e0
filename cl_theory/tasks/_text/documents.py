"""Documents from a text file, JSON Lines, Parquet or Python's own strings, read as a stream."""

import contextlib
import gzip
import io
import itertools
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from cl_theory._core.text import count, did_you_mean
from cl_theory.models._language.tokenizer import Message, Spans, Tokenizer

Record = Mapping[str, object]
TextSource = str | os.PathLike[str] | Iterable[str | Record]
LONG = 1 << 16  # Characters. A longer document is cut into blocks, as a text file is.
_BLOCK, _SHORTEST_BLOCK, _FEWEST_BLOCKS = 1024, 64, 40
_GUESSED_BYTES = 1 << 26  # A larger file is taken for UTF-8, since a guess would need all of it in memory.
_USUAL_FIELDS, _RECORDS = ("text", "messages", "completion"), (".jsonl", ".ndjson", ".json")


class Document(NamedTuple):
    """`spans` are its scored characters, or None for all. `form` is "plain", "block", "answer" or "chat".

    `score` is a difficulty, which a block of a text file lacks. `altered` is whether a chat template has
    changed what a message says.
    """

    text: str
    form: str
    spans: Spans | None = None
    score: float = 0.0
    altered: bool = False


class Reading(NamedTuple):
    """Which fields of a record hold the scored text, the prompt, and a difficulty."""

    field: str | None = None
    prompt: str | None = None
    encoding: str | None = None
    score: str | None = None


def path_of(source: TextSource) -> Path | None:
    return checked_path(source) if isinstance(source, str | os.PathLike) else None


def checked_path(source: str | os.PathLike[str]) -> Path:
    path, name = os.path.expanduser(source), os.fspath(source)[:200]
    if os.path.isdir(path):
        raise ValueError(f"{name} is a folder. Name the files in it, or join them into one.")
    if not os.path.exists(path):
        raise ValueError(f"There is no file {name!r}. Give the path of a .txt, .jsonl or .parquet file.")
    if not os.path.isfile(path):
        raise ValueError(f"{name} is a pipe or a device, which can be read only once. Save it as a file.")
    return Path(path)


def listed(source: TextSource) -> list[str | Record]:
    """A source that is no file. Each thing refused here would otherwise be read as its names."""
    import pandas as pd

    if isinstance(source, pd.DataFrame):
        source = source.to_dict("records")
    if isinstance(source, Mapping):
        raise ValueError("It is a dictionary. Give a list of records, or one split of a data set.")
    records: list[str | Record] = list(source)  # type: ignore[arg-type]
    if records and all(isinstance(each, str | os.PathLike) and os.path.isfile(each) for each in records):
        raise ValueError("It holds the names of files. Make a Text of each, and mix them.")
    return records


def documents(
    source: TextSource, reading: Reading, tokenizer: Tokenizer, notes: list[str]
) -> Iterator[Document]:
    if (path := path_of(source)) is None:
        yield from _of_records(enumerate(source, 1), reading, tokenizer, notes)  # type: ignore[arg-type]
        return
    from cl_theory._tables import json_lines  # It loads pandas and Arrow.

    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv", ".xlsx", ".xls", ".pdf", ".docx", ".zip", ".arrow", ".bz2", ".xz", ".zst"):
        raise ValueError(f"A {suffix} file is not read as text. Save it as .txt, JSON Lines or Parquet.")
    if suffix in (".parquet", ".pq"):
        yield from _of_records(_parquet(path), reading, tokenizer, notes)
        return
    with _decoded(path, reading.encoding, notes) as (stream, start):
        if suffix in _RECORDS or json_lines.is_json(start):
            yield from _of_records(
                json_lines.records(stream, remarks := list[int]()), reading, tokenizer, notes
            )
            notes += [f"Skipped {count(len(remarks), 'line')} of remarks."] * bool(remarks)
        elif reading.score is not None:
            raise ValueError(f"A text file has no field {reading.score!r}. Rank it by the loss.")
        else:
            yield from (Document(block, "block", None, math.nan) for block in _blocks(stream, len(start)))


@contextlib.contextmanager
def _decoded(path: Path, encoding: str | None, notes: list[str]) -> Iterator[tuple[IO[str], str]]:
    """The text, with every kind of line break as one, and enough of its start to tell a short file."""
    from cl_theory._tables.decoding import guess_encoding

    with path.open("rb") as file:
        stream: IO[bytes] = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file  # type: ignore[assignment]
        try:
            if encoding is None and len(content := stream.read(_GUESSED_BYTES)) < _GUESSED_BYTES and content:
                encoding = guess_encoding(content, notes)
            stream.seek(0)
            text = io.TextIOWrapper(stream, encoding or "utf-8")
            start = text.read(_BLOCK * _FEWEST_BLOCKS + 1)
            text.seek(0)
            text.read(start.startswith("\ufeff"))
            yield text, start.removeprefix("\ufeff")
        except UnicodeError:
            raise ValueError(
                f"It is not valid {encoding or 'UTF-8'} text. Name its encoding with --encoding."
            ) from None
        except LookupError as error:
            if type(error) is not LookupError:
                raise
            raise ValueError(
                f"There is no encoding {encoding!r}. Give one such as utf-8 or cp1252."
            ) from None
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise ValueError("It is a damaged or incomplete gzip file. Copy or compress it again.") from None


def _blocks(stream: IO[str], length: int) -> Iterator[str]:
    """Pieces that end with a line if they can, or else with a word. A short text has shorter ones."""
    size, rest = min(max(length // _FEWEST_BLOCKS, _SHORTEST_BLOCK), _BLOCK), ""
    while len(text := rest + stream.read(2 * size - len(rest))) == 2 * size:
        end = text.find("\n", size) + 1 or text.find(" ", size) + 1 or size
        yield text[:end]
        rest = text[end:]
    yield from [text] * bool(text.strip())


def _parquet(path: Path) -> Iterator[tuple[int, Record]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from enumerate((row for batch in file.iter_batches(256) for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError):
        raise ValueError("The Parquet file is damaged or cut short. Copy or export it again.") from None


def _of_records(
    records: Iterator[tuple[int, str | Record]], reading: Reading, tokenizer: Tokenizer, notes: list[str]
) -> Iterator[Document]:
    first, empty, cut, altered = list(itertools.islice(records, 2)), 0, 0, 0
    for number, record in itertools.chain(first, records):
        try:
            document = _document(record, reading, tokenizer)
        except ValueError as error:
            raise ValueError(f"Record {number:,}: {error}") from None
        if document is None:
            empty += 1
        elif document.form == "plain" and (len(document.text) > LONG or len(first) == 1):
            cut, text = cut + 1, document.text
            blocks = _blocks(io.StringIO(text, newline=""), len(text))
            yield from (document._replace(text=block, form="block") for block in blocks)
        elif len(document.text) > 64 * LONG:
            raise ValueError(
                f"Record {number:,} has a prompt or messages of over {64 * LONG:,} characters. Shorten it, "
                "or give it as plain text."
            )
        else:
            altered += document.altered
            yield document
    if altered:
        notes.append(
            "The model's chat template changes or leaves out some text, such as reasoning, in "
            f"{count(altered, 'record')}."
        )
    notes += [f"Left out {count(empty, 'record')} with no text to score."] * bool(empty)
    notes += [f"Cut {count(cut, 'long document')} into blocks, which are held out one by one."] * bool(cut)


def _document(record: str | Record, reading: Reading, tokenizer: Tokenizer) -> Document | None:
    from cl_theory._tables.json_lines import whole_characters

    if isinstance(record, str):
        if reading.prompt:
            raise ValueError(f"It is a plain string, with no field {reading.prompt!r}. Give records.")
        record, reading = {"text": record}, Reading(score=reading.score)
    if not isinstance(record, Mapping):
        raise ValueError(
            f"It is a {type(record).__name__}. Give strings, or dictionaries with the text in a field."
        )
    field = reading.field or next((name for name in _USUAL_FIELDS if name in record), "text")
    asked = reading.prompt or ("prompt" if field == "completion" and "prompt" in record else None)
    value, prompt = (
        _content(record, field, "--field"),
        None if asked is None else _content(record, asked, "--prompt"),
    )
    score = 0.0 if reading.score is None else _field(record, reading.score, "--difficulty")
    if not isinstance(score, int | float) or score != score:
        raise ValueError(f"Its {reading.score!r} is {score!r:.40}. A difficulty must be a number.")
    if value is None:
        return None
    if isinstance(value, list) or isinstance(prompt, list):
        value = value if isinstance(value, list) else [{"role": "assistant", "content": value}]
        earlier = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt or []
        text, spans = tokenizer.chat(messages := _messages([*earlier, *value]))
        altered = any(str(each["content"]).strip() not in text for each in messages)
        return Document(whole_characters(text), "chat", spans, score, altered) if spans else None
    if not (text := whole_characters(value)).strip():
        return None
    if prompt is None:
        return Document(text, "plain", None, score)
    before = whole_characters(prompt)
    before += "" if before[-1].isspace() or text[0].isspace() else "\n"
    return Document(before + text, "answer", [(len(before), len(before) + len(text))], score)


def _content(record: Record, name: str, flag: str) -> str | list[object] | None:
    """Text or messages, or None if the field is empty."""
    match value := _field(record, name, flag):
        case None:
            return None
        case bytes():
            return value.decode() or None
        case str() | int() | float() | np.number():
            return (str(value) or None) if value == value else None
        case list() | tuple() | np.ndarray():
            return list(value)
        case Mapping() if value:
            raise ValueError(
                f"Its {name!r} has fields of its own. Name one, as in {flag} {name}.{min(value)}."
            )
    raise ValueError(f"Its {name!r} is neither text nor a list of messages. Name another field.")


def _field(record: Record, name: str, flag: str) -> object:
    """A nested field is parent.child, as in a table."""
    parent, _, child = name.partition(".")
    if name not in record and isinstance(inner := record.get(parent), Mapping):
        return _field(inner, child, flag)
    if name not in record:
        raise ValueError(
            f"It has no field {name!r}.{did_you_mean(name, record)} Its fields are "
            f"{', '.join(map(repr, list(record)[:20]))}. Name one with {flag}."
        )
    return record[name]


def _messages(values: Sequence[object]) -> list[Message]:
    """Parquet gives every message every key, and a call of a tool has no content."""
    messages = [
        {"content": ""} | {key: value for key, value in each.items() if value is not None}
        for each in values
        if isinstance(each, Mapping) and "role" in each and ("content" in each or "tool_calls" in each)
    ]
    if len(messages) < len(values) or not all(isinstance(each["content"], str) for each in messages):
        raise ValueError('Each message needs a "role" and text as its "content". Correct the record.')
    return list(messages)
