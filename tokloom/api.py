"""`tokloom.load` and `tokloom.loader`: any finished result, as examples or as batches."""

from collections.abc import Sequence
from html import escape
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from msgspec.structs import asdict

from tokloom.core.errors import A_RESULT, UserError, printable
from tokloom.dataset.batches import Isolation
from tokloom.dataset.display import table_html
from tokloom.dataset.examples import IGNORE, ExampleList, Examples, checked_split
from tokloom.export.corpus import open_corpus_result
from tokloom.files import storage
from tokloom.store.arrays import Array
from tokloom.store.publish import readable, stored_kind
from tokloom.store.record import modality_of
from tokloom.tokenizer.tokenizer import from_definition

if TYPE_CHECKING:
    import torch

    from tokloom.dataset.loader import Loader


class Dataset(Examples):
    """What `load` returns: the examples in source order, without those that `pack` lists as dropped."""

    @property
    def classes(self) -> list[str]:
        """Under `classify`, the classes' names by id; none if the labels are scores."""
        return list(self.stores.tokens.meta.classes)

    def to_datasets(self, split: str | None = None, *, exact: bool = True, texts: bool | None = None) -> Any:
        """A memory-mapped `datasets.Dataset`, in the columns that the usual trainer for the objective takes.

        `split` defaults to the one that was loaded, or else train. The first call writes the rows into the
        cache of `datasets`, in one pass; later ones only open them. docs/training.md lists the columns.

        Where the trainer tokenises, and would get a special token, a stop token or a number wrong, this
        raises. With `exact=False` it only warns.

        Under `classify`, `texts` gives the texts in place of their ids, as Sentence Transformers takes them.
        That is the default for its embedding models.
        """
        from tokloom.dataset.trl import to_datasets

        split = checked_split(split or self.split or "train")
        return to_datasets(Examples(self.stores, self.pack, split, source=self.source), exact, texts)

    def decode(self, ids: Sequence[int] | Array) -> str:
        """The ids as text, with codes as `<code:N>` and merges as `<merge:N>`. Labels of -100 are skipped."""
        words: list[str] = []
        run: list[int] = []
        for token in np.asarray(ids).tolist():
            if name := self.visual_name(token):
                words += [self.layout.reference.decode(run, skip_special_tokens=False), name]
                run = []
            elif token != IGNORE:
                run.append(token)
        return "".join([*words, self.layout.reference.decode(run, skip_special_tokens=False)])

    def tokenizer(self) -> Any:
        """A transformers tokenizer of the whole vocabulary, with the chat template that was used.

        It has the appended markers, and codes and merges under the names that `decode` shows.
        """
        from transformers import PreTrainedTokenizerFast

        from tokloom.chat.rendering import PLAIN_TEMPLATE

        used, vocabulary = self.stores.tokenizer, self.vocabulary
        backend = from_definition(self.layout.reference.to_str())
        visual = range(vocabulary.text_size + len(vocabulary.appended), vocabulary.size)
        backend.add_tokens([self.visual_name(token) or f"<unused:{token}>" for token in visual])
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            model_input_names=["input_ids", *["token_type_ids"] * used.gives_types, "attention_mask"],
            chat_template=used.templates if used.tool_template else used.chat_template or PLAIN_TEMPLATE,
            **{"pad_token": backend.id_to_token(vocabulary.pad_id), **used.special_tokens},
        )

    def __repr__(self) -> str:
        lines = [
            f"\n  {name}: " + ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
            for name, counts in self._accounts().items()
        ]
        return printable(
            f"<tokloom.Dataset of {len(self):,} examples in {self.stores.folder}{''.join(lines)}>"
        )

    def _repr_html_(self) -> str:
        accounts = self._accounts()
        columns = list(
            dict.fromkeys(key for counts in accounts.values() for key, count in counts.items() if count)
        )
        rows = [[name, *(f"{counts[key]:,}" for key in columns)] for name, counts in accounts.items()]
        heading = (
            f"{len(self):,} examples of {self.split or 'all splits'}, for {self.stores.tokens.meta.name}"
        )
        first = ExampleList(self[:2])._repr_html_()
        return f"<p>{escape(heading)}</p>{table_html([['source', *columns], *rows]) if rows else ''}{first}"

    def _accounts(self) -> dict[str, dict[str, int]]:
        """What became of each source's records."""
        sources = [] if self.is_one_pass else self.stores.sample.meta.sources
        return {
            one.name: {
                key.replace("_", " "): count for key, count in asdict(one.records).items() if key != "kept"
            }
            | {f"in {split}": count for split, count in one.splits.items()}
            for one in sources
            if self.source in (None, one.name)
        }


def load(
    folder: str | PathLike[str],
    split: str | None = "train",
    data: str | PathLike[str] | None = None,
    *,
    source: str | None = None,
) -> Dataset:
    """The examples of a result, each with input_ids, labels, media and origin. Only manifests are read.

    `folder` is `intermediate/`, a run's folder or the OUT of `tokloom tokenise`. `split` is train, val, test
    or all. `data` is the data folder, needed only with `encode.lazy`, and only if it is no
    longer where the settings say. `source` names the only source to take.
    """
    path, split = storage.absolute(str(folder)), checked_split(split)
    if not storage.exists(path):
        raise UserError(f"{folder}: no such folder; give {A_RESULT}")
    kind = stored_kind(path := readable(path))
    if kind == "corpus":
        dataset = open_corpus_result(path, split)
    elif kind not in (None, "run"):
        raise UserError(f"{folder}: only a part of a result; give {A_RESULT}")
    else:
        dataset = Examples.open(path, split, None if data is None else str(data))
    if split == "train" and not dataset.pack.meta.splits["train"].rows:
        raise UserError(f'{folder}: all of its examples are held out; give split="val", "test" or "all"')
    return Dataset(dataset.stores, dataset.pack, split, source=source)


def _takes_one_video(dataset: Dataset) -> str | None:
    """The processor's name, if the videos cannot share a batch."""
    stores, model = dataset.stores, dataset.stores.clip_model
    if not (model and model.video and model.video.equal_frames):
        return None
    shards = (at for at, shard in enumerate(stores.encoded.shards) if modality_of(shard) == "video")
    counts = {int(count) for at in shards for count in stores.encoded.read(at, "grid.npy")[:, 0] if count}
    return model.name if len(counts) > 1 else None


def loader(
    folder: str | PathLike[str],
    split: str | None = "train",
    *,
    batch_size: int | None = None,
    shuffle: bool | None = None,
    seed: int | None = None,
    isolation: Isolation = "positions",
    padding_side: Literal["left", "right"] | None = None,
    trim: bool = False,
    mrope: bool | None = None,
    mask_dtype: "torch.dtype | None" = None,
    rank: int | None = None,
    world_size: int | None = None,
    drop_last: bool = False,
    data: str | PathLike[str] | None = None,
    source: str | None = None,
    **options: Any,
) -> "Loader":
    """Batches of int64 (B, L) input_ids, labels and position_ids, with the model's inputs for media.

    `batch_size` and `seed` default to the pipeline's, and `shuffle` to true for the training split.
    `isolation` keeps a row's examples apart: by restarting positions, a 4D mask of `mask_dtype`, or
    FlashAttention's cumulative lengths. `trim` pads a batch only to its longest row. `mrope` gives
    Qwen-VL's positions (4, B, L), by default if the data was made for it. `rank` and `world_size` default to
    those of torch.distributed. Other options, such as num_workers and prefetch_factor, are the DataLoader's.
    `source` gives the held-out rows of the one source of that name.

    Under `objective: prompt` a batch is what `generate` takes, padded on the left. Under `preference` and
    `contrastive` it holds such a batch for each role, and `batch_size` counts examples. Under `seq2seq` and
    `classify` it has input_ids, attention_mask and labels, as the model takes them.
    """
    from tokloom.dataset.batches import Collator
    from tokloom.dataset.loader import Loader, distributed_rank
    from tokloom.dataset.roles import RoleCollator
    from tokloom.dataset.rows import Rows, rows_of
    from tokloom.dataset.sampler import DistinctSchedule, Schedule

    dataset = load(folder, split, data, source=source)
    meta, objective = dataset.pack.meta, dataset.stores.objective
    rows = rows_of(dataset)
    if not rows:
        filled = ", ".join(name for name, figures in meta.splits.items() if figures.rows)
        whose = "" if source is None else f" of {source}"
        raise UserError(f"{folder}: no rows{whose} in split {split!r}; there are some in {filled or 'none'}")
    default_rank, default_size = distributed_rank()
    if model := _takes_one_video(dataset):
        if (batch_size or 1) > 1:
            raise UserError(
                f"batch_size: {model} takes only videos of as many frames in a batch, and these differ; set "
                "it to 1, or lower video.max_frames to that of the shortest"
            )
        batch_size = 1
    schedule = Schedule(
        rows=len(rows),
        batch_size=meta.batch_size if batch_size is None else batch_size,
        rank=default_rank if rank is None else rank,
        world_size=default_size if world_size is None else world_size,
        shuffle=split == "train" if shuffle is None else shuffle,
        seed=meta.seed if seed is None else seed,
        drop_last=drop_last,
    )
    side = padding_side or ("left" if objective.generates else "right")
    collator = Collator.of(dataset, trim, side, isolation, mrope, mask_dtype)
    if isinstance(rows, Rows):
        return Loader(rows, schedule, collator, **options)
    if objective.embeds:
        schedule = DistinctSchedule(schedule, rows.sizes)
        if split == "train":
            schedule.check_negatives()
    return Loader(rows, schedule, RoleCollator.of(dataset, collator), **options)
