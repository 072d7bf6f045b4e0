"""Text as tokens: by a model's own tokenizer and chat template, or as plain bytes."""

import functools
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn, Protocol

import numpy as np

from cl_theory.models._language.architecture import Config
from cl_theory.models._language.files import EXTRA

Spans = list[tuple[int, int]]  # Of characters.
Message = Mapping[str, object]
_END, _PROBE = "<|end|>", "\ue000"


class Encoded(NamedTuple):
    """Tokens, and the character before which each one ends."""

    tokens: np.ndarray
    ends: np.ndarray


class Tokenizer(Protocol):
    """`start` goes before a plain document, `before_prompt` before a prompt, and `end` after a document."""

    digest: str
    start: int
    before_prompt: list[int]
    end: int

    @property
    def blank(self) -> np.ndarray:
        """The tokens that are white space, or frame a document."""

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        """Without any special token that the text does not hold itself."""

    def decode(self, tokens: Sequence[int]) -> str:
        """With a line break for each token that ends a document."""

    def chat(self, messages: Sequence[Message]) -> tuple[str, Spans]:
        """The conversation as one text, and where the assistant speaks."""


class Bytes:
    """UTF-8's 256 bytes, and one token that ends a document."""

    digest, start, end = "bytes", 256, 256
    blank = np.array([*b" \t\r\n", end])

    def __init__(self) -> None:
        self.before_prompt = [self.start]

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        codes = (np.frombuffer(text.encode(), np.uint8) for text in texts)
        return [Encoded(each, np.cumsum(each >> 6 != 2)) for each in codes]  # 10xxxxxx continues a character.

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(10 if token == self.end else token for token in tokens).decode(errors="replace")

    def chat(self, messages: Sequence[Message]) -> tuple[str, Spans]:
        def line(message: Message) -> str:
            calls = json.dumps(message["tool_calls"], default=str) if "tool_calls" in message else ""
            return f"{message['role']}: {message['content']}{calls}\n"

        return _spoken(lambda own: "".join(map(line, own)), messages, ["\n"])

    @property
    def files(self) -> dict[str, bytes]:
        """As `tokenizers` writes bytes: each as a printable character, its own if it has one."""
        shown = [byte for byte in range(256) if chr(byte).isprintable() and not chr(byte).isspace()]
        hidden = [byte for byte in range(256) if byte not in shown]
        vocabulary = {chr(byte): byte for byte in shown} | {
            chr(256 + i): byte for i, byte in enumerate(hidden)
        }
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        tokenizer = {
            "version": "1.0",
            "added_tokens": [{"id": self.end, "content": _END, "special": True, **flags}],
            "pre_tokenizer": level,
            "decoder": level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        }
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": _END, "eos_token": _END}
        return {
            "tokenizer.json": json.dumps(tokenizer).encode(),
            "tokenizer_config.json": json.dumps(settings).encode(),
        }


class Pretrained:
    """From the contents of a model's files."""

    def __init__(self, files: Mapping[str, bytes], config: Config) -> None:
        try:
            import tokenizers
        except ImportError:
            raise ValueError(f"A pretrained model's text needs tokenizers. {EXTRA}") from None
        if "tokenizer.json" not in files:
            raise ValueError(
                "The model has no tokenizer.json. Save its tokenizer beside it with transformers."
            )
        try:
            self._own = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
            settings = json.loads(files.get("tokenizer_config.json", b"{}"))
        except ValueError as error:
            raise ValueError(
                f"The model's tokenizer is damaged ({error}). Download or save it again."
            ) from None
        self._own.no_truncation()
        self._own.no_padding()
        named = {name: each for name, each in settings.items() if name.endswith("_token") and each}
        self._special = {
            name: each["content"] if isinstance(each, dict) else each for name, each in named.items()
        }
        template = files.get("chat_template.jinja", b"").decode() or settings.get("chat_template")
        if isinstance(template, list):
            template = next((each["template"] for each in template if each["name"] == "default"), None)
        self._template: str | None = template
        by_name, by_config = (
            self._own.token_to_id(str(self._special.get("eos_token"))),
            config.get("eos_token_id"),
        )
        if by_name is None and by_config is None:
            raise ValueError(
                "The model names no token that ends a text. Set eos_token_id in its config.json."
            )
        self.end = int(np.ravel(by_config or 0)[0]) if by_name is None else by_name
        probe = self._own.encode("a")
        self.before_prompt = (
            probe.ids[: probe.special_tokens_mask.index(0)] if 0 in probe.special_tokens_mask else []
        )
        self.start = (self.before_prompt or [self.end])[0]
        parts = self._own.to_str(), self._template, self._special, self.end
        self.digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    @functools.cached_property
    def blank(self) -> np.ndarray:
        texts = self._own.decode_batch([[token] for token in range(self._own.get_vocab_size())])
        return np.array([self.start, self.end, *(i for i, text in enumerate(texts) if not text.strip())])

    def encode(self, texts: Sequence[str]) -> list[Encoded]:
        found = self._own.encode_batch(list(texts), add_special_tokens=False)
        return [
            Encoded(np.array(each.ids, int), np.array([end for _, end in each.offsets], int))
            for each in found
        ]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._own.decode(tokens, skip_special_tokens=False).replace(
            str(self._own.id_to_token(self.end)), "\n"
        )

    def chat(self, messages: Sequence[Message]) -> tuple[str, Spans]:
        endings = [each.content for each in self._own.get_added_tokens_decoder().values() if each.special]
        return _spoken(self._render, messages, endings)

    @functools.cached_property
    def _render(self) -> Callable[[Sequence[Message]], str]:
        """In Jinja's sandbox, where a template can only put text together."""
        import jinja2.sandbox

        def refuse(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        def render(messages: Sequence[Message]) -> str:
            try:
                return compiled().render(messages=messages, tools=None, documents=None, **self._special)
            except (jinja2.TemplateError, TypeError) as error:
                raise ValueError(
                    f"The model's chat template failed: {error}. Correct the messages."
                ) from None

        if (source := self._template) is None:
            raise ValueError(
                "The model has no chat template. Choose an instruct model, or give a prompt and its answer."
            )
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, indent=None: json.dumps(
            value, ensure_ascii=False, indent=indent
        )
        sandbox.globals.update(
            add_generation_prompt=False, raise_exception=refuse, strftime_now=time.strftime
        )
        # transformers' own tag only marks the assistant's text, which is found here in another way.
        plain = re.sub(
            r"(\{%-?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if 1"), source
        )
        compiled = functools.cache(lambda: sandbox.from_string(plain))
        return render


def _alike(one: str, other: str) -> int:
    """The length of their common start."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _spoken(
    render: Callable[[Sequence[Message]], str], messages: Sequence[Message], endings: Sequence[str]
) -> tuple[str, Spans]:
    """A message lies where the text changes if it is replaced. The token that ends it is scored too."""
    text, spans = render(messages), []
    ending = re.compile(rf"\s*?({'|'.join(map(re.escape, sorted(endings, key=len, reverse=True)))})")
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            other = render(
                [*messages[:index], {"role": "assistant", "content": _PROBE}, *messages[index + 1 :]]
            )
            start = _alike(text, other)
            end = len(text) - _alike(text[start:][::-1], other[start:][::-1])
            last = ending.match(text, end)
            spans.append((start, last.end() if last else end))
    return text, spans
