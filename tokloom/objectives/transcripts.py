"""Whisper's transcripts under `seq2seq`: the input is an audio clip alone, and the target has a prefix."""

import re

import numpy as np

from tokloom.chat.findings import SequenceIds
from tokloom.core.errors import RecordError
from tokloom.store.record import AUDIO, RecordSequence
from tokloom.tokenizer.tokenizer import Speech

PREFIX = 3  # ids, at most


def language_of(speech: Speech, given: str | None) -> str | None:
    """As the model knows it, from a code, a locale such as zh-CN, or a name."""
    spelt = (given or "").strip().lower()
    return next((name for name in (spelt, re.split("[-_]", spelt)[0]) if name in speech.languages), None)


def spoken_in(speech: Speech, target: RecordSequence) -> str | None:
    """A record's language; None for a model that is not told one."""
    if not speech.languages:
        return None
    given = speech.language or (target.template_kwargs or {}).get("language")
    if (language := language_of(speech, given)) is None:
        raise RecordError(f"unknown language: {given[:40]}" if given else "no language: Whisper is told one")
    return language


def with_prefix(speech: Speech, sequences: list[RecordSequence], ids: list[SequenceIds]) -> list[SequenceIds]:
    """The model itself puts <|startoftranscript|> before its labels."""
    if sequences[0].media != [AUDIO]:
        raise RecordError("unsupported content: a text as the input of a model for speech")
    (given, target), language = ids, spoken_in(speech, sequences[1])
    prefix = [speech.languages[language], speech.tasks[speech.task]] if language else []
    labels = np.concatenate([[*prefix, speech.untimed], target.ids])
    return [
        given._replace(ids=given.ids[:0], mask=given.mask[:0]),
        target._replace(ids=labels, mask=np.ones(len(labels), bool)),
    ]
