"""Runs a model's own processor on one clip at a time, knowing nothing of the model.

The processor never sees a user's text: it gets the clip's markup between two EOS tokens.
`model/clip_parity.py` checks that the pieces add up to its own result for a whole conversation.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tokloom.core.errors import RecordError, first_line, require
from tokloom.media.clip_encoding import ClipModel, Markup
from tokloom.store.arrays import Array

Tensors = dict[str, Any]
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
_opened: dict[str, "ClipProcessor"] = {}


class ClipProcessor:
    def __init__(self, name: str, revision: str | None = None) -> None:
        """A model's own code never runs."""
        require("torchvision", "torch")
        import transformers

        self.official = transformers.AutoProcessor.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
        self.tokenizer: Any = getattr(self.official, "tokenizer", None)
        added = self.tokenizer.added_tokens_decoder if self.tokenizer else {}
        self._special = [at for at, token in added.items() if token.content.strip()]

    def run(self, markup: Markup, **media: Any) -> tuple[Array, Tensors]:
        """int64 (n, 2), the ids that it writes for a clip and their types; and the clip's other tensors."""
        eos = self.tokenizer.eos_token
        made = self.call(self.official, text=[eos + markup.text + eos], **media)
        ids = made.pop("input_ids")[0].numpy()
        del made["attention_mask"]
        types = [made.pop(name)[0].numpy() for name in TOKEN_TYPES if name in made] or [np.zeros_like(ids)]
        first, last, *_ = np.flatnonzero(ids == self.tokenizer.eos_token_id)
        return np.column_stack([ids, types[0]])[first + 1 : last], made

    @staticmethod
    def call(function: Callable[..., Any], *inputs: Any, **options: Any) -> Tensors:
        try:
            return dict(function(*inputs, **options, return_tensors="pt"))
        except MemoryError:
            raise
        except Exception as error:  # each processor has kinds of its own
            raise RecordError(f"the model's processor refused it: {first_line(error)}") from error

    def plain_ends(self, ids: Array) -> tuple[list[int], list[int]]:
        """The ids before the first special token, and after the last."""
        special = np.flatnonzero(np.isin(ids, self._special))
        if not len(special):
            raise RecordError("the model's processor wrote no special token where the clip stands")
        return ids[: special[0]].tolist(), ids[special[-1] + 1 :].tolist()

    def block(self, markup: Markup, written: Array) -> Array:
        """What `run` gave, without the text around it, as runs: int32 (n, 3)."""
        before, after = (self.tokenizer.encode(text, add_special_tokens=False) for text in markup.around)
        stop = len(written) - len(after)
        if written[: len(before), 0].tolist() != before or written[stop:, 0].tolist() != after:
            raise RecordError("the model's processor writes other text around a clip like this one")
        return as_runs(written[len(before) : stop])


def as_runs(tokens: Array) -> Array:
    """int32 (runs, 3), from the ids and types (n, 2)."""
    starts = np.flatnonzero(np.diff(tokens, axis=0, prepend=-1).any(axis=1))
    counts = np.diff(starts, append=len(tokens))
    return np.column_stack([tokens[starts, 0], counts, tokens[starts, 1]]).astype(np.int32)


def open_clip_processor(model: ClipModel, open_file: Callable[[str], BinaryIO]) -> ClipProcessor:
    """From its saved files, wherever they lie, and once in a process."""
    if model.digest not in _opened:
        with tempfile.TemporaryDirectory() as folder:
            for name in model.files:
                with open_file(name) as file:
                    Path(folder, Path(name).name).write_bytes(file.read())
            _opened.clear()
            _opened[model.digest] = ClipProcessor(folder)
    return _opened[model.digest]


def joined(parts: list[Tensors]) -> Tensors:
    """The tensors of several media as those of one batch.

    Where they differ beyond their first axis they are padded as SmolVLM pads videos: pixels with zeros, by
    which its model knows them, and masks with ones.
    """
    torch, batch = require("torch", "torch"), {}
    for name in dict.fromkeys(name for part in parts for name in part):
        tensors = [part[name] for part in parts if name in part]
        if len(tensors) == 1 or not torch.is_tensor(tensors[0]):
            batch[name] = tensors[0]
            continue
        shape = np.max([tensor.shape for tensor in tensors], axis=0)
        for at, tensor in enumerate(tensors):
            if (lacking := (shape - tensor.shape)[1:]).any():
                padding = [count for missing in lacking[::-1].tolist() for count in (0, missing)]
                tensors[at] = torch.nn.functional.pad(tensor, padding, value=int(name.endswith("mask")))
        batch[name] = torch.cat(tensors)
    return batch
