"""`Dataset.to_datasets`: a result in the columns that TRL's trainers take.

`SFTTrainer` takes packed ids, but only without images. Every other case tokenises by itself, so it gets the
records that have rows, as messages in the form that the chat template was given them.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from tokloom.chat.chat import ChatTokenizer, supervised_answers
from tokloom.chat.findings import Changed
from tokloom.chat.loss_mask import shared_start
from tokloom.chat.rendering import to_json
from tokloom.chat.template import OWN_IMAGE
from tokloom.core.errors import UserError, plural, require
from tokloom.core.terminal import log
from tokloom.dataset.examples import Examples, Image
from tokloom.dataset.rows import Rows, records_with_rows
from tokloom.files.images import as_plain_rgb
from tokloom.runner.fingerprints import stage_digest
from tokloom.store.record import IMAGE, Kind, RecordSequence, Turn, kind_counts
from tokloom.tokenizer.tokenizer import Loadable

Columns = dict[str, Any]  # a row's values, or each column's feature
Generated = tuple[Columns, Callable[[], Iterator[Columns]]]  # the features, and what gives the rows

# TRL gives each of these a meaning, so a `keep` column of that name becomes `kept_NAME`.
RESERVED = {
    *("prompt", "chosen", "rejected", "completion", "messages", "image", "images"),
    *("input_ids", "labels", "tools", "chat_template_kwargs"),
}
USE_LOADER = "use tokloom.loader"


def to_datasets(dataset: Examples, exact: bool) -> Any:
    datasets, stores = require("datasets", "datasets"), dataset.stores
    if not len(Rows(dataset)):
        filled = ", ".join(name for name, figures in dataset.pack.meta.splits.items() if figures.rows)
        raise UserError(
            f"to_datasets: no rows in split {dataset.split!r}; there are some in {filled or 'none'}"
        )
    kind = max(*kind_counts(stores.records.shards), Kind.CONVERSATION)
    if kind == Kind.OTHER:
        raise UserError(f"to_datasets: TRL has no trainer for this objective; {USE_LOADER}")
    has_ids = stores.objective.packs and (stores.encoding is None or dataset.vocabulary.codes > 0)
    from tokloom.dataset.trl_rows import FinishedRows, check_trl  # which imports `datasets`

    if has_ids and dataset.settings.strategy not in ("pad", "fixed", "concat"):
        check_trl()
    if kind == Kind.CONTRASTIVE:
        features, rows = _contrastive(dataset, datasets)
    elif not has_ids:
        features, rows = _Messages(dataset, datasets, kind, exact).layout()
    else:
        features, rows = _packed(dataset, datasets)
    identity = f"{dataset.pack.digest} {dataset.split} {exact} {stage_digest('pack')}"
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


def _image_files(dataset: Examples, record: int) -> list[Columns]:
    entries = dataset.image_entries.entry(record).tolist()
    files = {entry: as_plain_rgb(Image(entry, 0, 0, dataset.stores).source_bytes()) for entry in set(entries)}
    return [{"bytes": files[entry], "path": None} for entry in entries]


def _contrastive(dataset: Examples, datasets: Any) -> Generated:
    """For Sentence Transformers, which takes every column as an input. Texts have their prefixes."""
    records, meta = records_with_rows(dataset), dataset.stores.tokens.meta
    sizes = dataset.sequence_sizes.take(records)
    roles, features = dataset.stores.objective.roles(Kind.CONTRASTIVE, int(sizes.lengths.max())), {}
    for at, role in enumerate(roles):
        counts = set(sizes.values[sizes.offsets[:-1][sizes.lengths > at] + at, 1].tolist())
        if counts not in ({0}, {1}):
            raise UserError(f"to_datasets: {role} is not always a text, or always one image; {USE_LOADER}")
        features[role] = datasets.Image() if counts == {1} else datasets.Value("large_string")

    def rows() -> Iterator[Columns]:
        for record in records.tolist():
            row, images = dict.fromkeys(roles), iter(_image_files(dataset, record))
            for role, sequence in zip(roles, dataset.stores.content(record), strict=False):
                if sequence.images and sequence.text:
                    origin = dataset.stores.origin(record)
                    raise UserError(
                        f"to_datasets: the {role} of {origin} is an image and a text; {USE_LOADER}"
                    )
                prefix = meta.prefix if role == "anchor" else meta.passage_prefix
                row[role] = next(images) if sequence.images else prefix + sequence.text
            yield row

    return features, rows


class _Messages:
    """Records as a `prompt` and its answers. `kind` is the records', or CONVERSATION for the next token."""

    def __init__(self, dataset: Examples, datasets: Any, kind: Kind, exact: bool) -> None:
        self._dataset, self._datasets, self._kind, self._exact = dataset, datasets, kind, exact
        self._records, stores = sorted(records_with_rows(dataset).tolist()), dataset.stores
        self._kept = {self._column(name): (name, key) for name, key in stores.sample.meta.kept.items()}
        self._is_plain = kind == Kind.PAIR and not stores.content(self._records[0])[0].turns
        self._has_images, self._has_warned = len(stores.images) > 0, False
        if dataset.vocabulary.codes:
            raise UserError(
                f"to_datasets: TRL tokenises this objective by itself, and knows no codes; {USE_LOADER}"
            )
        if not self._is_plain:
            self._chat = ChatTokenizer(Loadable(stores.tokenizer, f"{stores.tokens.folder}/tokenizer"))
            if self._has_images and self._chat.image_markup == OWN_IMAGE:
                raise UserError(
                    f"to_datasets: TRL needs a chat template with a place for images; {USE_LOADER}"
                )

    @staticmethod
    def _column(name: str) -> str:
        return f"kept_{name}" if name in RESERVED else name

    def layout(self) -> Generated:
        datasets, stores = self._datasets, self._dataset.stores
        text = datasets.Value("large_string")
        answers = stores.objective.roles(self._kind, 0) or ["completion"]
        features = dict.fromkeys(
            ["prompt", *answers], text if self._is_plain else datasets.List(datasets.Json())
        )
        features |= {"images": datasets.List(datasets.Image())} if self._has_images else {}
        if not self._is_plain:
            features["tools"] = text
        if stores.tokenizer.template_kwargs and not self._is_plain:
            features["chat_template_kwargs"] = datasets.Json()
        scalars = {"bool": "bool", "int": "int64", "float": "float64", "str": "large_string"}
        for column, (_, key) in self._kept.items():
            scalar = scalars.get(key.removeprefix("list of "))
            feature = datasets.Value(scalar) if scalar else datasets.Json()
            features[column] = datasets.List(feature) if key.startswith("list of ") else feature
        if not any(b'"tools":' in text for text in self._texts()):
            features.pop("tools", None)
        for difference in self._differences(features):
            log.warning(f"to_datasets: TRL tokenises these records by itself, so {difference}")
        return features, lambda: ({name: row[name] for name in features} for row in self._rows())

    def _texts(self) -> Iterator[bytes]:
        """Each shard's records as one string, without decoding any."""
        records = self._dataset.stores.records
        for shard in range(len(records.shards)):
            yield from (
                bytes(chunk.buffers()[2]) for chunk in records.read(shard, "records.arrow")["text"].chunks
            )

    def _differences(self, features: Columns) -> Iterator[str]:
        """Where the trainer's tokens will not be tokloom's."""
        tokens = self._dataset.stores.tokens
        if cut := int(tokens.column("cut")[self._records].astype(bool).sum()):
            yield f"{plural(cut, 'record')} that text_max_len cut are whole; give it a max_length instead"
        first_origins = {tally.wording: tally.first for tally in tokens.meta.findings}
        if origin := first_origins.get(Changed.SPECIAL_AS_TEXT):
            self._inexact(f"a special token's string in a text, as in {origin}, becomes that token")
        if origin := first_origins.get(Changed.STOP_APPENDED):
            self._inexact(f"an answer that the template leaves open, as in {origin}, gets no stop token")
        if self._kind == Kind.PROMPT and "chat_template_kwargs" in features:
            yield "give chat_template_kwargs to GRPOConfig, which does not read them from the rows"
        if self._kind == Kind.PROMPT and "tools" in features:
            yield "give the tools to GRPOTrainer, which does not read them from the rows"

    def _inexact(self, difference: str) -> None:
        problem = f"to_datasets: TRL tokenises these records by itself, and {difference}"
        if self._exact:
            raise UserError(f"{problem}; {USE_LOADER}, or accept that with exact=False")
        log.warning(problem)

    def _rows(self) -> Iterator[Columns]:
        stores = self._dataset.stores
        for record in self._records:
            fields, images = stores.kept(record), _image_files(self._dataset, record)
            shared = {column: _encoded(fields.get(name), key) for column, (name, key) in self._kept.items()}
            shared["chat_template_kwargs"] = stores.tokenizer.template_kwargs
            for row in self._answer_rows(record) if stores.objective.packs else self._role_rows(record):
                yield shared | row | {"images": images[: row.get("images", 0)]}

    def _role_rows(self, record: int) -> Iterator[Columns]:
        sequences, row = self._dataset.stores.content(record), Columns()
        if bool(sequences[0].turns) == self._is_plain:
            origin = self._dataset.stores.origin(record)
            raise UserError(
                f"to_datasets: {origin} mixes pairs of plain texts and of conversations; {USE_LOADER}"
            )
        if self._is_plain:
            yield _plain_pair(*sequences)
            return
        for role, sequence in zip(
            self._dataset.stores.objective.roles(self._kind, 0), sequences, strict=True
        ):
            prompt = sequence.turns[: sequence.prompt]
            earlier = sum(turn.role == "assistant" for turn in prompt)
            messages, answers, tools = self._messages(record, sequence)
            start = len(messages) if self._kind == Kind.PROMPT else answers[earlier]
            row |= {
                role: messages[start:],
                "prompt": messages[:start],
                "tools": tools,
                "images": sequence.images,
            }
        yield row

    def _answer_rows(self, record: int) -> Iterator[Columns]:
        """A row for each supervised answer, since TRL supervises either all of a conversation or its end."""
        stores = self._dataset.stores
        kind, text = Kind(stores.field(record, "kind")), stores.field(record, "text")
        count = len(self._dataset.image_entries.entry(record))
        if kind == Kind.DOCUMENT or stores.tokens.meta.train_on == "all":
            what = f"the plain document {stores.origin(record)}" if kind == Kind.DOCUMENT else "train_on: all"
            raise UserError(f"to_datasets: beside images, TRL has no layout for {what}; {USE_LOADER}")
        if kind == Kind.CONVERSATION:
            (talk,) = stores.content(record)
        else:
            asked = Turn("user", (*[IMAGE] * count, self._dataset.settings.image_prompt))
            talk = RecordSequence((asked, Turn("assistant", (text,))))
        messages, answers, tools = self._messages(record, talk)
        answer_turns = [at for at, turn in enumerate(talk.turns) if turn.role == "assistant"]
        for at in supervised_answers(talk, stores.tokens.meta.train_on):
            start = answers[answer_turns.index(at)]
            images = sum(turn.parts.count(IMAGE) for turn in talk.turns[: at + 1])
            if images <= count:  # truncation may have cut later images off
                yield {
                    "prompt": messages[:start],
                    "completion": [messages[start]],
                    "tools": tools,
                    "images": images,
                }

    def _messages(self, record: int, talk: RecordSequence) -> tuple[list[str], list[int], str | None]:
        """Each message as JSON, the indices of the assistant's, and the tools as JSON."""
        template, _, turns, tools = self._chat.prepare(replace(talk, prompt=0), [])
        messages = list(map(to_json, template.messages(turns)))
        # `datasets` reads 0.3 in a JSON column as 0.30000000000000004.
        called = (message for message, turn in zip(messages, turns, strict=True) if turn.calls)
        read = self._datasets.Json().decode_example
        if not self._has_warned and any(read(message) != json.loads(message) for message in called):
            origin, self._has_warned = self._dataset.stores.origin(record), True
            self._inexact(f"`datasets` alters the last digits of a number in a tool call of {origin}")
        answers = [at for at, turn in enumerate(turns) if turn.role == "assistant"]
        return messages, answers, to_json(tools) if tools else None


def _plain_pair(chosen: RecordSequence, rejected: RecordSequence) -> Columns:
    """The prompt is the words that both start with."""
    shared = chosen.text[: shared_start(chosen.text, rejected.text)]
    length = len(shared.rstrip(" "))
    return {"prompt": shared[:length], "chosen": chosen.text[length:], "rejected": rejected.text[length:]}


def _encoded(value: Any, key: str) -> Any:
    return to_json(value) if key == "json" and value is not None else value
