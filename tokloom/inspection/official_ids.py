"""Whether a record's stored ids are those that transformers gives."""

import re
from typing import Any

import numpy as np

from tokloom.chat.chat import PROMPT, ChatTokenizer, supervised_answers
from tokloom.chat.contexts import Conversation
from tokloom.chat.rendering import NO_TEMPLATE, official_date
from tokloom.chat.template import OWN_IMAGE, SLOTS
from tokloom.core.errors import UserError, first_line
from tokloom.core.settings import TokeniseSettings
from tokloom.dataset.examples import Example
from tokloom.objectives.table import OBJECTIVES
from tokloom.objectives.tokenising import Options
from tokloom.objectives.transcripts import PREFIX, spoken_in
from tokloom.store.record import RecordSequence
from tokloom.tokenizer.official import add_tokens
from tokloom.tokenizer.resolve import resolve
from tokloom.tokenizer.special import end_with_eos
from tokloom.tokenizer.tokenizer import DEFINITION, Tokenizer, auto_tokenizer, import_function

TRUST = "--trust-remote-code"


def _tiktoken_reference(name: str) -> Any:
    """The encoding run by transformers instead of tiktoken."""
    loadable = resolve(TokeniseSettings(tokenizer=name))
    return auto_tokenizer(f"{loadable.place}/{DEFINITION}", False)


class Official:
    """transformers' tokenizer; or the user's function, which is its own reference."""

    def __init__(self, name: str, used: Tokenizer, trust: bool) -> None:
        self.name, self.used, self.trust = name, used, trust
        if used.backend == "function" and not trust:
            raise UserError(f"{name} is code that would be run; allow it with {TRUST}")
        try:
            load = {"function": import_function, "tiktoken": _tiktoken_reference}.get(used.backend)
            self.tokenizer: Any = load(name) if load else auto_tokenizer(name, trust)
        except Exception as error:  # the hub, transformers and an import each have kinds of their own
            needs_trust = "trust_remote_code" in str(error)
            fix = f"allow its code with {TRUST}" if needs_trust else "is it still there?"
            raise UserError(f"cannot load the tokenizer {name} ({first_line(error)}); {fix}") from error
        if used.matched_tokens:
            add_tokens(self.tokenizer, used.matched_tokens)
        added = getattr(self.tokenizer, "added_tokens_decoder", {}).values()
        self.special = {token.content for token in added if token.special} | {*used.special_tokens.values()}

    def spells_special(self, text: str) -> bool:
        return any(token in text for token in self.special)

    def text(self, texts: list[str], max_len: int | None, formatted: bool) -> list[int]:
        """Of one text or a pair."""
        if self.used.backend == "function":
            return list(self.tokenizer(*texts))[:max_len]
        if formatted:
            head, tail = (
                "".join(self.tokenizer.convert_ids_to_tokens(ids)) for ids in (self.used.head, self.used.tail)
            )
            texts = [
                re.sub(rf"{re.escape(tail)}\s*\Z", "", text.removeprefix(head))
                if tail
                else text.removeprefix(head)
                for text in texts
            ]
        self.tokenizer.truncation_side = "right"
        options = {
            "add_special_tokens": self.used.backend != "tiktoken",
            "split_special_tokens": not formatted,
        }
        cut = {"truncation": max_len is not None, "max_length": max_len}
        return list(self.tokenizer.encode(*texts, **options, **cut, verbose=False))

    def rendered(self, talk: Conversation, count: int, prompt: bool) -> str:
        """The first so many turns, with OWN_IMAGE for each medium."""
        template = talk.template
        is_prefilled = talk.turns[count - 1].prefill
        with official_date():
            text: str = self.tokenizer.apply_chat_template(
                list(map(dict, template.messages(talk.turns[:count]))),
                talk.tools,
                chat_template=template.renderer.source,
                add_generation_prompt=prompt and not is_prefilled,
                continue_final_message=is_prefilled,
                tokenize=False,
                **{**self.used.template_variables, **(talk.variables or {})},
            )
        for kind, (before, after) in {"image": self.used.around_image, **self.used.around_clips}.items():
            text = text.replace(template.markups[kind], SLOTS[kind]).replace(
                SLOTS[kind], before + OWN_IMAGE + after
            )
        return text

    def transcript(self, target: RecordSequence, max_len: int | None) -> list[int]:
        """Whisper's labels, before which the model puts its first token."""
        speech = self.used.speech
        assert speech
        if language := spoken_in(speech, target):
            self.tokenizer.set_prefix_tokens(language, speech.task)
        ids = self.text([target.text], None, False)[1:]
        start = len(self.tokenizer.prefix_tokens) - 1
        kept = max_len and start + max(max_len - PREFIX, 2) - 1
        return [*ids[:-1][:kept], ids[-1]]

    def ids(self, talk: Conversation, text: str) -> list[int]:
        """Of a rendered conversation, without its images."""
        self.tokenizer.add_tokens([OWN_IMAGE], special_tokens=True)
        slot, head = self.tokenizer.convert_tokens_to_ids(OWN_IMAGE), list(self.used.head)
        ids = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False)
        takes_head = self.used.template_takes_head or talk.template.renderer.source == NO_TEMPLATE
        return [
            token
            for token in (head if takes_head and ids[: len(head)] != head else []) + ids
            if token != slot
        ]


def is_official(
    stored: list[Example],
    said: list[RecordSequence],
    options: Options,
    official: Official,
    chat: ChatTokenizer | None,
) -> bool:
    """`stored` are a record's sequences, and `said` its content as it was trained on."""
    objective = OBJECTIVES[options.objective]
    if said[0].turns and chat:
        sides = [stored] if objective.packs else [[one] for one in stored]
        return all(_is_conversation(*side, options, official, chat) for side in zip(sides, said, strict=True))
    if official.used.speech and said[0].media:
        return np.array_equal(official.transcript(said[1], options.max_len), stored[1].text_ids)
    texts = [one.text and options.prefixes[at > 0] + one.text for at, one in enumerate(said)]
    tokenizer, limit = official.used, options.max_len
    for sequence, given in zip(
        stored, [texts] if objective.joins else [[text] for text in texts], strict=True
    ):
        wanted = official.text(given, limit if objective.truncates else None, options.formatted)
        is_closed = options.formatted and end_with_eos(tokenizer, given)[0]
        if not (objective.truncates or tokenizer.adds_own_eos or tokenizer.eos_id is None or is_closed):
            wanted.append(tokenizer.eos_id)
        if is_closed and sequence.layout.stores.holds_eos:  # whose last token is taken for an appended one
            wanted.pop()
        if wanted[:limit] != sequence.text_ids.tolist():
            return False
    return True


def _is_conversation(
    stored: list[Example], said: RecordSequence, options: Options, official: Official, chat: ChatTokenizer
) -> bool:
    """Each example is the official rendering of some turns, or starts with an answer's official context.

    In the second case the rest, which transformers cannot render, has to be what tokloom makes of it now.
    """
    talk, mode = chat.prepare(said, options.mode, [], escape=False), options.mode
    answers = supervised_answers(talk.turns, mode.train_on)
    whole = official.ids(talk, official.rendered(talk, len(talk.turns), mode.train_on == PROMPT))
    first = stored[0].text_ids.tolist()
    if len(stored) == 1 and first == whole[: len(whole) - stored[0].cut]:
        return True
    again = chat.encode(said, mode)
    if len(again) != len(stored):
        return False
    ends = [at + 1 for at, turn in enumerate(talk.turns) if turn.role == "assistant"]
    starts = [official.ids(talk, official.rendered(talk, at, True)) for at in answers if at]
    starts += [
        official.ids(talk, official.rendered(talk, end, False)) for end in ends if end - 1 not in answers
    ]
    for sequence, redone in zip(stored, again, strict=True):
        ids = sequence.text_ids.tolist()
        # The last token of a pair's prompt may have merged with its answer.
        shared = [start[: len(start) - (not mode.may_split)][: len(ids)] for start in starts]
        if not any(ids[: len(start)] == start for start in shared):
            return False
        if not np.array_equal(redone.ids[: options.max_len], ids):
            return False
    return True
