"""`tokloom.processor`: a tokenising function for `datasets.map`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from os import PathLike
from typing import Any

from tokloom import __version__
from tokloom.core.errors import UserError
from tokloom.core.settings import TokeniseSettings
from tokloom.core.terminal import log
from tokloom.tokenizer.engines import Disagreement, tokenise_texts
from tokloom.tokenizer.official import Keys
from tokloom.tokenizer.resolve import resolve
from tokloom.tokenizer.tokenizer import Loadable

_distrusted: set[str] = set()


@dataclass(frozen=True)
class Processor:
    """Holds only names, so that it pickles, and `datasets` fingerprints it the same every time."""

    tokenizer: str | Callable[[str], Sequence[int]]
    text_field: str = "text"
    trust_remote_code: bool = False
    version: str = __version__

    def __call__(self, example: Mapping[str, Any]) -> dict[str, Any]:
        if self.text_field not in example:
            raise UserError(f"no field {self.text_field!r} among {list(example)}; name it with text_field")
        given = example[self.text_field]
        is_batch = isinstance(given, Iterable) and not isinstance(given, str)
        texts: list[Any] = list(given) if is_batch else [given]
        if others := [text for text in texts if not isinstance(text, str)]:
            raise UserError(
                f"{self.text_field} holds {others[0]!r} where text should be; filter such rows out"
            )
        ids = self._encode(texts)
        if not is_batch:
            return {"ids": ids[0], "len": len(ids[0])}
        return {"ids": ids, "len": [len(row) for row in ids]}

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if not isinstance(self.tokenizer, str):
            return [[int(token) for token in self.tokenizer(text)] for text in texts]
        loadable = _resolved(self.tokenizer, self.trust_remote_code)
        try:
            # For a lone text, the spot check would cost about what the fast path saves.
            fast = len(texts) > 1 and self.tokenizer not in _distrusted
            ids = tokenise_texts(loadable, texts, fast=fast).ids
        except Disagreement as error:
            log.warning(f"{error}; the reference takes over")
            _distrusted.add(self.tokenizer)
            return self._encode(texts)
        end = -1 if loadable.tokenizer.adds_own_eos else None
        return [ids.entry(index)[:end].tolist() for index in range(len(texts))]


@cache
def _resolved(name: str, trust: bool) -> Loadable:
    keys = Keys("tokloom.processor", "eos_token", "trust_remote_code=True")
    return resolve(TokeniseSettings(tokenizer=name, trust_remote_code=trust), keys)


def processor(
    name: str | PathLike[str] | Callable[[str], Sequence[int]],
    *,
    text_field: str = "text",
    trust_remote_code: bool = False,
) -> Processor:
    """A picklable function from `{"text": str or list}` to `{"ids", "len"}`.

    `name` is a hub name, a folder, `tiktoken:NAME`, or a function from a string to its ids. The
    tokenizer is loaded on first use. Its own BOS is kept, and no EOS is appended.
    """
    return Processor(name if callable(name) else str(name), text_field, trust_remote_code)


processor_gpt2_tokenizer = processor("openai-community/gpt2")
processor_gemma3_tokenizer = processor("google/gemma-3-270m")
