"""`Dataset.to_datasets` for TRL's trainers that tokenise by themselves: a `prompt` and its answers.

They get messages in the form that the chat template was given them, or strings where there was no template.
"""

import dataclasses
import json
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace

from tokloom.chat.chat import ChatTokenizer, Mode, exchange_ends, supervised_answers
from tokloom.chat.contexts import Conversation
from tokloom.chat.edges import shared_start
from tokloom.chat.findings import Changed
from tokloom.chat.rendering import NO_TEMPLATE, to_json
from tokloom.chat.template import OWN_IMAGE
from tokloom.core.errors import UserError
from tokloom.core.terminal import log
from tokloom.dataset.columns import USE_LOADER, Columns, Generated, image_files, token_ends
from tokloom.dataset.examples import Examples
from tokloom.dataset.rows import records_with_rows
from tokloom.store.arrays import Array
from tokloom.store.record import IMAGE, Kind, RecordSequence, Turn, text_of

# TRL gives each of these a meaning, so a `keep` column of that name becomes `kept_NAME`.
RESERVED = {
    *("prompt", "chosen", "rejected", "completion", "messages", "image", "images"),
    *("input_ids", "labels", "tools", "chat_template_kwargs"),
}


class Messages:
    """`kind` is the records', or CONVERSATION for the next token."""

    def __init__(self, dataset: Examples, datasets: Any, kind: Kind, exact: bool) -> None:
        self._dataset, self._datasets, self._kind, self._exact = dataset, datasets, kind, exact
        self._records, stores = sorted(records_with_rows(dataset).tolist()), dataset.stores
        self._kept = {self._column(name): (name, key) for name, key in stores.kept_types.items()}
        self._has_images, self._said = len(stores.images) > 0, set[str]()
        if dataset.vocabulary.codes:
            raise UserError(
                f"to_datasets: TRL tokenises this objective by itself, and knows no codes; {USE_LOADER}"
            )
        self._is_plain = not stores.objective.packs and self._lacks_template(self._records[0])
        if stores.clips:
            raise UserError(f"to_datasets: TRL takes no audio; {USE_LOADER}")
        if self._has_images and (self._is_plain or self._chat.image_markup == OWN_IMAGE):
            raise UserError(f"to_datasets: TRL needs a chat template with a place for images; {USE_LOADER}")

    @cached_property
    def _chat(self) -> ChatTokenizer:
        return ChatTokenizer(self._dataset.stores.loadable)

    def _prepared(self, record: int, sequence: RecordSequence) -> Conversation:
        return self._chat.prepare(sequence, self._dataset.stores.options(record).mode, [], escape=False)

    def _lacks_template(self, record: int) -> bool:
        first = self._dataset.stores.content(record)[0]
        return not first.turns or self._prepared(record, first).template.renderer.source == NO_TEMPLATE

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
        has_kwargs = stores.tokenizer.template_kwargs or any(
            b'"template_kwargs":' in text for text in self._texts()
        )
        if has_kwargs and not self._is_plain:
            features["chat_template_kwargs"] = datasets.Json()
        scalars = {"bool": "bool", "int": "int64", "float": "float64", "str": "large_string"}
        for column, (_, key) in self._kept.items():
            scalar = scalars.get(key.removeprefix("list of "))
            feature = datasets.Value(scalar) if scalar else datasets.Json()
            features[column] = datasets.List(feature) if key.startswith("list of ") else feature
        if not any(b'"tools":' in text for text in self._texts()):
            features.pop("tools", None)
        self._check_differences(features)
        return features, lambda: ({name: row[name] for name in features} for row in self._rows())

    def _texts(self) -> Iterator[bytes]:
        """Each shard's records as one string, without decoding any."""
        records = self._dataset.stores.records
        for shard in range(len(records.shards)):
            yield from (
                bytes(chunk.buffers()[2]) for chunk in records.read(shard, "records.arrow")["text"].chunks
            )

    def _check_differences(self, features: Columns) -> None:
        """Where the trainer's tokens will not be tokloom's."""
        first_origins = {tally.wording: tally.first for tally in self._dataset.stores.tokens.meta.findings}
        if origin := first_origins.get(Changed.SPECIAL_AS_TEXT):
            self._inexact("a special token's string in a text becomes that token", origin)
        if not self._is_plain and (origin := first_origins.get(Changed.STOP_APPENDED)):
            self._inexact("an answer that the template leaves open gets no stop token", origin)
        if origin := first_origins.get(Changed.AS_GENERATED):
            self._inexact("an answer is not written as the model generates it", origin)
        lead = "to_datasets: TRL tokenises these records by itself, so give"
        if self._kind == Kind.PROMPT and "chat_template_kwargs" in features:
            log.warning(f"{lead} chat_template_kwargs to GRPOConfig, which does not read them from the rows")
        if self._kind == Kind.PROMPT and "tools" in features:
            log.warning(f"{lead} the tools to GRPOTrainer, which does not read them from the rows")

    def _inexact(self, difference: str, origin: object, fix: str = USE_LOADER) -> None:
        problem = f"to_datasets: TRL tokenises these records by itself, and {difference}, as in {origin}"
        if self._exact:
            raise UserError(f"{problem}; {fix}, or accept that with exact=False")
        if difference not in self._said:
            self._said.add(difference)
            log.warning(problem)

    def _rows(self) -> Iterator[Columns]:
        dataset, stores = self._dataset, self._dataset.stores
        for record in self._records:
            fields, sequences = stores.kept(record), dataset.sequences(record)
            images = image_files(dataset, [image.entry for image in sequences[-1].images])
            shared = {column: _encoded(fields.get(name), key) for column, (name, key) in self._kept.items()}
            content = stores.content(record)
            shared["chat_template_kwargs"] = stores.tokenizer.template_kwargs | (
                content[0].template_kwargs or {}
            )
            if stores.objective.packs:
                rows = list(self._answer_rows(record, content, any(one.cut for one in sequences)))
            else:
                rows = [self._role_row(record, content, [one.cut > 0 for one in sequences])]
            for row in rows:
                yield shared | row | {"images": images[: row.get("images", 0)]}

    def _role_row(self, record: int, sequences: list[RecordSequence], are_cut: list[bool]) -> Columns:
        stores, row = self._dataset.stores, Columns()
        if self._lacks_template(record) != self._is_plain:
            origin = stores.origin(record)
            raise UserError(f"to_datasets: {origin} mixes plain texts and conversations; {USE_LOADER}")
        if not sequences[0].turns:
            pairs = zip(sequences, are_cut, strict=True)
            return _plain_pair(*(self._cut_text(record, one.text, is_cut) for one, is_cut in pairs))
        options = stores.options(record)
        for role, sequence, is_cut in zip(
            stores.objective.roles(self._kind, 0), sequences, are_cut, strict=True
        ):
            talk = self._prepared(record, sequence)
            start = len(talk.turns)
            if self._kind != Kind.PROMPT:
                start = len(
                    self._prepared(record, replace(sequence, turns=sequence.turns[: sequence.prompt])).turns
                )
            if is_cut:
                talk = self._cut(
                    talk, start, options.mode, lambda ids, mask: len(ids) <= (options.max_len or 0)
                )
            prompt, answer = self._sides(record, talk, start, len(talk.turns))
            row |= {role: answer, "prompt": prompt, "tools": _tools(talk), "images": len(sequence.media)}
        return row

    def _answer_rows(self, record: int, sequences: list[RecordSequence], is_cut: bool) -> Iterator[Columns]:
        """A row for each supervised answer, since TRL supervises either all of a conversation or its end."""
        stores, origin = self._dataset.stores, self._dataset.stores.origin(record)
        options = stores.options(record)
        (said,) = options.as_trained(sequences, stores.tokenizer)
        if not said.turns and said.media and said.text:
            fix = f"name the chat model in `model`, which makes captions conversations; or {USE_LOADER}"
            self._inexact("a bare caption becomes a conversation", origin, fix)
            options = options._replace(image_prompt=self._dataset.settings.image_prompt)
            (said,) = options.as_trained(sequences, stores.tokenizer)
        if not said.turns or options.formatted or options.train_on == "all":
            what = "train_on: all" if options.train_on == "all" else f"the plain text of {origin}"
            raise UserError(f"to_datasets: beside images, TRL has no layout for {what}; {USE_LOADER}")
        talk = self._prepared(record, said)
        if is_cut:
            talk = self._first_exchanges(talk, options.mode)
        for at in supervised_answers(talk.turns, options.train_on):
            prompt, completion = self._sides(record, talk, at, at + 1)
            images = sum(turn.parts.count(IMAGE) for turn in talk.turns[: at + 1])
            yield {"prompt": prompt, "completion": completion, "tools": _tools(talk), "images": images}

    def _first_exchanges(self, talk: Conversation, mode: Mode) -> Conversation:
        """What truncation has left: whole exchanges, or the start of the first."""
        limit, ends = mode.max_len or 0, exchange_ends(talk.turns)

        def is_long(end: int) -> bool:
            examples = self._chat.encode_prepared(dataclasses.replace(talk, turns=talk.turns[:end]), mode)
            return max(len(example.ids) for example in examples) > limit

        fitting = bisect_left(ends, True, key=is_long)
        talk = dataclasses.replace(talk, turns=talk.turns[: ends[max(fitting - 1, 0)]])
        if fitting:
            return talk
        start = supervised_answers(talk.turns, mode.train_on)[0]
        # The loader's example has the same words, but no room for the stop token after them.
        return self._cut(talk, start, mode, lambda ids, mask: np.flatnonzero(mask)[-1] <= limit)

    def _cut(
        self, talk: Conversation, start: int, mode: Mode, fits: Callable[[Array, Array], bool]
    ) -> Conversation:
        """With as much of its turns from `start` on as `fits`, by the last example's ids and mask."""
        # Each ending is a turn, with so many characters of its reasoning and of its text.
        endings: list[tuple[int, int, int | None]] = []
        for at, turn in enumerate(talk.turns[start:], start):
            if turn.role == "assistant":
                endings += [(at, end, 0) for end in token_ends(self._dataset, turn.reasoning)]
                endings += [
                    (at, len(turn.reasoning), end) for end in token_ends(self._dataset, text_of(turn.parts))
                ]
                endings += [(at, len(turn.reasoning), None)] if turn.calls else []

        def ending_at(ending: tuple[int, int, int | None]) -> Conversation:
            at, thought, said = ending
            turn = talk.turns[at]
            if said is not None:
                turn = Turn("assistant", (text_of(turn.parts)[:said],), reasoning=turn.reasoning[:thought])
            return dataclasses.replace(talk, turns=[*talk.turns[:at], turn])

        def is_long(ending: tuple[int, int, int | None]) -> bool:
            ids, mask, *_ = self._chat.encode_prepared(ending_at(ending), mode)[-1]
            return bool(mask.any()) and not fits(ids, mask)

        return ending_at(endings[max(bisect_left(endings, True, key=is_long) - 1, 0)])

    def _cut_text(self, record: int, text: str, is_cut: bool) -> str:
        """One side of a pair of plain texts. TRL adds the BOS and the EOS."""
        tokenizer, options = self._dataset.stores.tokenizer, self._dataset.stores.options(record)
        if options.formatted:
            text = self._without_bos(text)
        if not is_cut:
            return text
        ends = token_ends(self._dataset, text)[: max((options.max_len or 0) - len(tokenizer.head) - 1, 1)]
        return text[: ends[-1]]

    def _without_bos(self, text: str) -> str:
        head = self._dataset.stores.tokenizer.head
        return text.removeprefix("".join(map(self._dataset.layout.reference.id_to_token, head)))

    def _sides(self, record: int, talk: Conversation, start: int, stop: int) -> tuple[Any, Any]:
        """The turns before `start`, and those from there to `stop`. Each message is a string of JSON."""
        turns = talk.turns
        if self._is_plain:
            texts = [text_of(turn.parts) for turn in turns]
            return self._without_bos("".join(texts[:start])), "".join(texts[start:stop])
        if start < stop and turns[start - 1].prefill:
            self._inexact("a prefill is supervised with its answer", self._dataset.stores.origin(record))
            start -= 1
        prompt, answer = (
            list(map(to_json, talk.template.messages(part))) for part in (turns[:start], turns[start:stop])
        )
        # `datasets` reads 0.3 in a JSON column as 0.30000000000000004.
        read = self._datasets.Json().decode_example
        if any(read(one) != json.loads(one) for one in (*prompt, *answer) if '"tool_calls": ' in one):
            self._inexact(
                "`datasets` alters the last digits of a number in a tool call",
                self._dataset.stores.origin(record),
            )
        return prompt, answer


def _tools(talk: Conversation) -> str | None:
    return to_json(talk.tools) if talk.tools else None


def _plain_pair(chosen: str, rejected: str) -> Columns:
    """The prompt is the words that both start with."""
    length = len(chosen[: shared_start(chosen, rejected)].rstrip(" "))
    return {"prompt": chosen[:length], "chosen": chosen[length:], "rejected": rejected[length:]}


def _encoded(value: Any, key: str) -> Any:
    return to_json(value) if key == "json" and value is not None else value
