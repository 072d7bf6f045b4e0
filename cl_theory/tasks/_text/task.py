"""`Text`."""

import functools
import math
import os
from collections.abc import Iterable

import jax
import numpy as np
from jax import Array

from cl_theory._core import checks
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import assign, pytree, static
from cl_theory._core.text import count
from cl_theory.models._language.model import LanguageModel
from cl_theory.models._language.tokenizer import Tokenizer
from cl_theory.models._language.transformer import NEW, SCORED, Transformer
from cl_theory.tasks._from_loss import FromLoss
from cl_theory.tasks._rows import all_on_device, placed, take
from cl_theory.tasks._text.copies import TextRows, copied_rows
from cl_theory.tasks._text.corpus import Corpus, corpus_of
from cl_theory.tasks._text.documents import Reading, TextSource
from cl_theory.tasks._text.packing import packed

MAX_LEVELS, MAX_TEST_TOKENS = 100, 1 << 26
_SCORED_TOKENS = 1024  # In one batch, when documents are ranked by their loss.


@pytree
class Text(FromLoss):
    """Predict each next token of some text, with a language model. Its scores are in nats a token.

    Documents are packed into rows, where none sees another, and one that is too long goes on in the next
    rows. Whole documents are held out for the test, or scattered blocks of a text file. A curriculum keeps
    copies of them out of every `Text` that it trains on. Tokens are kept in the user's cache, and a large
    corpus is read from there a batch at a time.

    Args:
        source: The path of a `.txt`, JSON Lines or Parquet file, a list of strings or of records, or a
            pandas frame.
        model: From `cl.models.pretrained` or `cl.models.byte_model`.
        context: The tokens in a row.
        field: The field of each record that is scored. If it holds chat messages, they go through the model's
            own template and only the assistant's are scored. None takes "text", "messages", or "completion"
            with its "prompt".
        prompt: A field that comes before it, and is not scored. A line break parts them unless a space does.
        test: Text to test on, in the same forms. None holds some of `source` out.
        held_out: The share of the documents to hold out. With 0, a source trains on them all.
        test_tokens: No more are held out once the test has so many.
        encoding: The file's. None tells UTF-8, UTF-16 and Windows-1252 apart, in a file of up to 64 MiB.
        seed: Chooses the held-out documents.

    Attributes:
        bytes_per_token: Of the scored test text.
        notes: What was left out, cut or assumed.

    Example:
        >>> from unittest import mock
        >>> import pathlib, tempfile
        >>> cache = tempfile.TemporaryDirectory()
        >>> with mock.patch("platformdirs.user_cache_path", lambda name: pathlib.Path(cache.name)):
        ...     task = cl.tasks.Text([f"{n} + {n} = {2 * n}" for n in range(50)], cl.models.byte_model(), 32)
        >>> task.train["tokens"].shape[1], task.notes
        (33, ())
        >>> cache.cleanup()
    """

    bytes_per_token: float
    notes: tuple[str, ...] = static()
    _transformer: Transformer = static()
    _tokenizer: Tokenizer = static()

    def __init__(
        self,
        source: TextSource,
        model: LanguageModel,
        context: int = 128,
        *,
        field: str | None = None,
        prompt: str | None = None,
        test: TextSource | None = None,
        held_out: float = 0.2,
        test_tokens: int = 32_768,
        encoding: str | None = None,
        seed: int = 0,
    ) -> None:
        reading = Reading(field, prompt, encoding)
        corpus = _read(source, model, context, reading)
        self._fill(
            model,
            context,
            corpus,
            *_parted(
                source,
                corpus,
                None if test is None else _read(test, model, context, reading),
                held_out,
                test_tokens,
                seed,
            ),
        )

    @classmethod
    def by_difficulty(
        cls,
        source: TextSource,
        model: LanguageModel,
        context: int = 128,
        *,
        by: str = "length",
        levels: int = 3,
        field: str | None = None,
        prompt: str | None = None,
        test: TextSource | None = None,
        held_out: float = 0.2,
        test_tokens: int = 32_768,
        encoding: str | None = None,
        seed: int = 0,
    ) -> list["Text"]:
        """Such a task's training documents in `levels` parts, the easiest first. All have its test.

        `by` is "length", "loss" for that of the untrained model, or the name of a field of numbers.
        """
        reading = Reading(field, prompt, encoding, None if by in ("length", "loss") else by)
        corpus = _read(source, model, context, reading)
        own = None if test is None else _read(test, model, context, reading._replace(score=None))
        kept, tested, held = _parted(source, corpus, own, held_out, test_tokens, seed)
        if by == "length" and np.isnan(corpus.documents["score"]).all():
            raise ValueError(
                f"{_name(source)} is read in blocks of one length, so that cannot rank them. Save it as JSON "
                "Lines, with a record for each document, or rank by the loss."
            )
        levels = checks.whole("levels", levels, 2, min(MAX_LEVELS, max(len(kept), 2)))
        scores = (
            _losses(model, corpus, kept, context)
            if by == "loss"
            else corpus.documents[kept]["length" if by == "length" else "score"]
        )
        parts = np.array_split(np.argsort(scores, stable=True), levels)
        return [
            object.__new__(cls)._fill(model, context, corpus, kept[np.sort(part)], tested, held)
            for part in parts
        ]

    def __repr__(self) -> str:
        return f"Text(rows={self.rows}, test_rows={len(self.test['tokens'])})"

    def init(self, key: Array) -> Params:
        """The model's first parameters."""
        return self._transformer.init(key, self.frozen)

    def text(self, row: int) -> str:
        """What a training row holds, as `cl.design.influence` numbers them."""
        rows = take(self.train, np.array([checks.whole("row", row, 0, self.rows - 1)]))  # type: ignore[arg-type]
        return self._tokenizer.decode(
            np.asarray(rows["tokens"])[np.asarray(rows["flags"]) & NEW > 0].tolist()
        ).strip()

    def bits_per_byte(self, loss: float) -> float:
        """A loss in nats a token, in a unit that can be compared across tokenizers."""
        return loss / self.bytes_per_token / math.log(2)

    def _fill(
        self,
        model: LanguageModel,
        context: int,
        corpus: Corpus,
        kept: np.ndarray,
        tested: Corpus,
        held: np.ndarray,
    ) -> "Text":
        if (size := tested.documents[held]["length"].sum()) > MAX_TEST_TOKENS:
            raise ValueError(
                f"The test has {size:,} tokens, and the limit is {MAX_TEST_TOKENS:,}. Give it fewer."
            )
        train, test, entries = (
            packed(corpus, kept, context),
            packed(tested, held, context),
            tested.documents[held],
        )
        notes = list(dict.fromkeys([*corpus.notes, *tested.notes]))
        if split := train.split + test.split:
            notes.append(
                f"The context of {context:,} tokens is too short for {count(split, 'example')}, where the "
                "end of the answer cannot see all of the prompt. Every answer is still scored whole."
            )
        assign(self, train=placed(train.rows), test=all_on_device(test.rows), rows=len(train.rows["flags"]))
        assign(
            self, frozen=model.base, loss=model._transformer.loss, error=None, _init=None, notes=tuple(notes)
        )
        assign(self, _transformer=model._transformer, _tokenizer=model._tokenizer)
        assign(
            self,
            bytes_per_token=float(entries["bytes"].sum() / entries["scored"].sum()),
        )
        return self

    def _copied_rows(self, blocks: Iterable[TextRows], train: TextRows) -> np.ndarray:
        return copied_rows(blocks, self.test, train, self.bytes_per_token, self._tokenizer.blank)


def _read(source: TextSource, model: LanguageModel, context: int, reading: Reading) -> Corpus:
    if not isinstance(model, LanguageModel):
        raise ValueError("model must come from cl.models.pretrained or cl.models.byte_model.")
    shape, tokenizer = model._transformer.architecture, model._tokenizer
    checks.whole("context", context, 2, shape.positions)
    try:
        return corpus_of(source, reading, tokenizer, shape.vocabulary)
    except (ValueError, OSError) as error:
        raise ValueError(
            f"Cannot read {_name(source)}. {getattr(error, 'strerror', None) or error}"
        ) from None


def _name(source: TextSource) -> str:
    return os.fspath(source)[:200] if isinstance(source, str | os.PathLike) else "the list"


def _shuffled(corpus: Corpus, seed: int) -> np.ndarray:
    """By their hashes, so that copies stay together, and a file's order or its form makes no difference."""
    salt = np.random.default_rng(checks.whole("seed", seed, 0)).integers(2**64, dtype=np.uint64)
    return np.argsort(corpus.documents["hash"] * (salt | np.uint64(1)), stable=True)


def _parted(
    source: TextSource, corpus: Corpus, test: Corpus | None, held_out: float, test_tokens: int, seed: int
) -> tuple[np.ndarray, Corpus, np.ndarray]:
    """The documents to train on, and a corpus with its documents to test on."""
    if test is not None:
        return _shuffled(corpus, seed), test, np.arange(len(test.documents))
    if checks.size("held_out", held_out) >= 1:
        raise ValueError(f"held_out is {held_out}. Pass a share below 1.")
    entries = corpus.documents[order := _shuffled(corpus, seed)]
    if not held_out:  # Every task has a test. A curriculum leaves this one out only if it is the target's.
        return order, corpus, order[:1]
    enough = np.searchsorted(entries["scored"].cumsum(), checks.whole("test_tokens", test_tokens, 1)) + 1
    # The test ends where a new text begins.
    cuts = np.flatnonzero(np.diff(entries["hash"])) + 1
    if not len(cuts):
        raise ValueError(
            f"The text of {_name(source)} is too short to hold any of it out. Give it more, or its own test."
        )
    cut = cuts[np.abs(cuts - min(held_out * len(order), float(enough))).argmin()]
    return order[cut:], corpus, order[:cut]


def _losses(model: LanguageModel, corpus: Corpus, numbers: np.ndarray, context: int) -> np.ndarray:
    """Each document's mean."""
    if model.base is None:
        raise ValueError(
            "A model that starts at random has no loss to rank by. Use a pretrained one, or the length."
        )
    rows, size = packed(corpus, numbers, context).rows, max(_SCORED_TOKENS // context, 1)
    score = functools.partial(jax.jit(model._transformer.token_losses), model.init(jax.random.key(0)))
    ends, totals, done = corpus.documents[numbers]["scored"].cumsum(), np.zeros(len(numbers)), 0
    from cl_theory._runtime.progress import progress_bar  # It loads Rich.

    with progress_bar("Ranking", len(rows["flags"]), None) as advance:
        for start in range(0, len(rows["flags"]), size):
            own = {name: each[start : start + size] for name, each in rows.items()}
            batch = {name: np.resize(each, (size, context + 1)) for name, each in own.items()}
            losses = np.asarray(score(batch, model.base))[: len(own["flags"])][
                own["flags"][:, 1:] & SCORED > 0
            ]
            np.add.at(totals, np.searchsorted(ends, done + np.arange(len(losses)), side="right"), losses)
            done += len(losses)
            advance(len(own["flags"]))
    return totals / np.diff(ends, prepend=0)
