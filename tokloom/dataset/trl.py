"""`Dataset.to_datasets`: a result in the columns that the usual trainer for its objective takes.

Those that take ids get them: TRL's `SFTTrainer` without images, and transformers' own for `seq2seq` and
`classify`. The others tokenise by themselves.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokloom.core.errors import UserError, require
from tokloom.dataset.columns import USE_LOADER, Columns, Generated
from tokloom.dataset.embedding_columns import contrastive, labelled_texts
from tokloom.dataset.examples import Examples
from tokloom.dataset.message_columns import Messages
from tokloom.dataset.rows import Rows, WholeRecords
from tokloom.runner.fingerprints import stage_digest
from tokloom.store.record import Kind, kind_counts


def to_datasets(dataset: Examples, exact: bool, texts: bool | None) -> Any:
    datasets, stores = require("datasets", "datasets"), dataset.stores
    if not len(Rows(dataset)):
        filled = ", ".join(name for name, figures in dataset.pack.meta.splits.items() if figures.rows)
        raise UserError(
            f"to_datasets: no rows in split {dataset.split!r}; there are some in {filled or 'none'}"
        )
    kind = max(*kind_counts(stores.records.shards), Kind.CONVERSATION)
    if kind == Kind.OTHER:
        raise UserError(f"to_datasets: TRL has no trainer for this objective; {USE_LOADER}")
    if stores.clip_model:
        raise UserError(f"to_datasets: its trainers take no video or audio; {USE_LOADER}")
    has_ids = stores.objective.packs and (stores.encoding is None or dataset.vocabulary.codes > 0)
    from tokloom.dataset.trl_rows import FinishedRows, check_trl  # which imports `datasets`

    if has_ids and dataset.settings.strategy not in ("pad", "fixed", "concat"):
        check_trl()
    if texts is not None and kind != Kind.CLASSIFIED:
        raise UserError("to_datasets: texts= is for objective classify; leave it out")
    if kind == Kind.CONTRASTIVE:
        features, rows = contrastive(dataset, datasets)
    elif kind == Kind.CLASSIFIED and (stores.profile.is_embedder if texts is None else texts):
        features, rows = labelled_texts(dataset, datasets, _label(dataset, datasets))
    elif kind in (Kind.SEQ2SEQ, Kind.CLASSIFIED):
        features, rows = _unpacked(dataset, datasets, kind)
    elif not has_ids:
        features, rows = Messages(dataset, datasets, kind, exact).layout()
    else:
        features, rows = _packed(dataset, datasets)
    identity = (
        f"{dataset.pack.digest} {dataset.split} {dataset.source} {exact} {texts} {stage_digest('pack')}"
    )
    fingerprint = f"tokloom-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    try:
        made = datasets.Dataset.from_generator(rows, datasets.Features(features), fingerprint=fingerprint)
    except datasets.exceptions.DatasetGenerationError as error:
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        raise
    return FinishedRows.of(made) if has_ids else made


def _packed(dataset: Examples, datasets: Any) -> Generated:
    """With `seq_lengths`, TRL restarts the positions at each example."""
    is_packed = dataset.settings.strategy not in ("pad", "fixed")
    names = ["input_ids", "labels", *(["seq_lengths"] if is_packed else [])]

    def rows() -> Iterator[Columns]:
        for row in Rows(dataset):
            yield dict(zip(names, (row.input_ids, row.labels, row.lengths), strict=False))

    return dict.fromkeys(names, datasets.List(datasets.Value("int32"))), rows


def _label(dataset: Examples, datasets: Any) -> Any:
    classes = dataset.stores.tokens.meta.classes
    return datasets.ClassLabel(names=list(classes)) if classes else datasets.Value("float32")


def _unpacked(dataset: Examples, datasets: Any, kind: Kind) -> Generated:
    """For `DataCollatorForSeq2Seq` and `DataCollatorWithPadding`."""
    if len(dataset.stores.images):
        raise UserError(f"to_datasets: ids alone would lack the images; {USE_LOADER}")
    names = ["input_ids", "attention_mask"]
    if kind == Kind.SEQ2SEQ:
        names.append("labels")
    elif dataset.stores.tokenizer.gives_types:
        names.append("token_type_ids")
    features = dict.fromkeys(names, datasets.List(datasets.Value("int32")))
    features |= {"label": _label(dataset, datasets)} if kind == Kind.CLASSIFIED else {}

    def rows() -> Iterator[Columns]:
        for example in WholeRecords(dataset):
            others = example.fields | {"attention_mask": np.ones_like(example.input_ids)}
            yield {name: example[name] if name in example else others[name] for name in features}

    return features, rows
