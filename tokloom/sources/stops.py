"""The unused fields that stop a run, because without them the records would be trained on wrongly.

They are known by their values, and by the words in their names. Each message names a setting that ends it.
"""

import re
from typing import NoReturn

from tokloom.core.errors import UserError
from tokloom.core.settings import Objective
from tokloom.sources.advice import PROMPTS, Adviser
from tokloom.sources.fields import bundle_roles, given_names, plain_name
from tokloom.sources.speakers import FLAGS
from tokloom.sources.unused import INSIDE, METADATA, TALKS, Seen, word_set, words_of

_BETTER = word_set("chosen preferred winner winning win accepted positive pos good better")
_WORSE = word_set("rejected reject dispreferred loser losing lose negative neg bad worse wrong incorrect")
_SURE = word_set("chosen rejected")  # the others have other uses, as in a caption's `negative_prompt`
_CANDIDATE = re.compile(r"(response|answer|completion|output|conversation|summary)[ab012jk]")

# Words in the name of a label whose false or 0 marks a bad answer, and of one whose true or 1 does.
_APPROVES = word_set("label labels kto desirable correct thumbs feedback preference verdict liked approved")
_APPROVES |= {"helpful", "mask", *_BETTER, *FLAGS}
_REJECTS = {"undesirable", "skip", "ignore", "exclude", *_WORSE, *(name for name in FLAGS if not FLAGS[name])}
# Booleans that describe a record without judging its answer.
_DESCRIBES = word_set(
    "has toxic redacted flagged deleted synthetic truncated multiturn multi nsfw english translated public "
    "end error partial prefix cached"
)
_MASKS = {*FLAGS, "mask", "traindetail", "traindetails", "trainingdetail"}


def check_fields(adviser: Adviser) -> None:
    objective, not_kept = adviser.layout.objective, adviser.not_kept()
    if objective == "next_token":
        _check_contrastive(adviser)
        _check_preference(adviser)
    for name, seen in adviser.seen.items():
        _check_flag(adviser, name, seen)
        if objective in ("next_token", "contrastive") and _is_label(name, seen, name in not_kept):
            fix = f"Remove the bad answers from the data or, to train on all, {adviser.ignoring(name)}"
            is_column = objective == "next_token" and seen.traits & TALKS
            other = f". {_switching(adviser, 'preference', 'KTO', label=name)}" if is_column else ""
            _stop(seen, f"{name} seems to mark answers as good or bad. {fix}{other}")
    for name, seen in not_kept.items():
        _check_answer(adviser, name, seen)
        _check_kind(adviser, name, seen)


def _stop(seen: Seen, message: str) -> NoReturn:
    raise UserError(f"{seen.where}: {message}")


def _switching(adviser: Adviser, objective: Objective, purpose: str, **names: str) -> str:
    """How to read the data under another objective, with the fields that it would not find by their names."""
    layout = adviser.layout
    if layout.text_only:
        return f"For {purpose}, use `tokloom run` with `objective: {objective}`"
    used = bundle_roles(tuple(adviser.seen), layout.fields, objective)
    unknown = {role: name for role, name in names.items() if name not in getattr(used, role)}
    settings = [layout.advise(f"fields.{role}", name) for role, name in unknown.items()]
    return " and ".join([f"For {purpose}, set `objective: {objective}`", *settings])


def _check_contrastive(adviser: Adviser) -> None:
    """An anchor or a query with a positive, which no other objective reads."""
    layout, seen = adviser.layout, adviser.seen
    unread = tuple(name for name in seen if "unread" in seen[name].traits and "text" in seen[name].traits)
    used = bundle_roles(unread, layout.fields, "contrastive")
    is_positive = bool(used.positive) and bool(words_of(used.positive[0]) & _BETTER)
    if used.anchor and is_positive and not layout.text_only:
        problem = f"{used.anchor[0]} and {used.positive[0]} look like data for an embedding model"
        alone = f"To train on {used.positive[0]} as text, {layout.advise('fields.text', used.positive[0])}"
        _stop(seen[used.anchor[0]], f"{problem}. {alone}. {_switching(adviser, 'contrastive', 'embeddings')}")


def _check_preference(adviser: Adviser) -> None:
    """The user decides by naming the field to train on."""
    given = given_names(adviser.layout.fields)
    named = {word for names in given.values() for name in names for word in words_of(name)}
    if given.keys() & {"text", "answer"} or named & _BETTER or not (sides := _sides(adviser)):
        return
    chosen = next((name for name in sides if not words_of(name) & _WORSE), None)
    if chosen is None or "answered" in adviser.seen[chosen].traits:
        fix = f"To train on the rest alone, {adviser.ignoring(*sides)}"
    else:
        seen = adviser.seen[chosen]
        unused = set(map(plain_name, adviser.seen))
        has_prompt = seen.used.keys() & {"text", "conversation"} or PROMPTS & unused
        role = "conversation" if "dialogue" in seen.traits else "answer" if has_prompt else "text"
        role, name = ("text", adviser.path_to_all(chosen)) if adviser.layout.text_only else (role, chosen)
        fix = f"To train on {chosen} alone, {adviser.layout.advise(f'fields.{role}', name)}"
    rejected = next((name for name in sides if name != chosen), sides[0])
    names = {"chosen": chosen} if chosen and chosen != rejected else {}
    names["rejected"] = rejected
    other = _switching(adviser, "preference", "DPO", **names)
    _stop(adviser.seen[sides[0]], f"preference data in {' and '.join(sides[:4])}. {fix}. {other}")


def _sides(adviser: Adviser) -> list[str]:
    """The fields that hold the sides of a preference pair."""
    texts = {
        name: seen.traits
        for name, seen in adviser.seen.items()
        if "text" in seen.traits and "outside" not in seen.traits and METADATA.isdisjoint(words_of(name))
        if "unread" in seen.traits or not adviser.layout.text_only
    }
    asked = [name for name, traits in texts.items() if not traits & {"document", "caption"}]
    if any(words_of(name) & _SURE for name in texts) or any(words_of(name) & _WORSE for name in asked):
        return [name for name in texts if words_of(name) & (_BETTER | _WORSE)]
    # Under any other names: several answers to one prompt, of which none was taken.
    unanswered = [name for name in asked if "answered" not in texts[name]]
    rivals = [name for name in unanswered if _CANDIDATE.fullmatch(plain_name(name)) or "reply" in texts[name]]
    return rivals if len(rivals) > 1 else []


def _check_flag(adviser: Adviser, name: str, seen: Seen) -> None:
    """Reading has taken the flags that it can obey."""
    if seen.traits & {"answer", "turn"} and plain_name(name.rpartition(".")[2]) in _MASKS:
        obeyed = "only a flag of 0, 1, true or false on a whole turn, such as `weight`, is obeyed"
        fix = f"change the data or, to supervise as usual, {adviser.ignoring(name)}"
        _stop(seen, f"{name} decides what is supervised, but {obeyed}; {fix}")


def _is_label(name: str, seen: Seen, by_values: bool) -> bool:
    """Whether it has two values at most, and marks some answer as bad."""
    words, traits = words_of(name), seen.traits
    if traits & {"other", "text"} or words & _DESCRIBES or not traits & {"answer", *TALKS}:
        return False
    if words & _REJECTS:
        return bool(traits & {"true", "one"})
    if words & _APPROVES:
        return bool(traits & {"false", "zero"})
    return by_values and "false" in traits and bool(traits & {"true", "answer"})


def _check_answer(adviser: Adviser, name: str, seen: Seen) -> None:
    """Without the answer that stands beside it, only a conversation's history would be trained on."""
    is_answer = "reply" in seen.traits or ("prose" in seen.traits and METADATA.isdisjoint(words_of(name)))
    if is_answer and seen.traits & TALKS == {"unanswered"} and not adviser.layout.fields.answer:
        fix = f"if it does, {adviser.answering(name)}; if not, {adviser.ignoring(name)}"
        _stop(seen, f"the conversations end without an answer, which {name} may hold; {fix}")


def _check_kind(adviser: Adviser, name: str, seen: Seen) -> None:
    """Rows that hold text, but as a part of something that tokloom cannot read."""
    layout, media = adviser.layout, min(seen.traits & {"audio", "video"}, default=None)
    is_text = not seen.traits & (INSIDE | TALKS)
    if layout.fields.text or "outside" in seen.traits or (layout.text_only and "unread" not in seen.traits):
        return
    if not (media or (is_text and "role" in seen.traits)):
        return
    if is_text and "text" in seen.used:
        alone = layout.advise("fields.text", seen.used["text"][0])
    else:
        alone = adviser.naming_text() if is_text else adviser.ignoring(name)
    if media:
        _stop(seen, f"{media} is not supported, and the field {name} holds some; for the text alone, {alone}")
    names = " and ".join([name, *[other for other in adviser.seen if "parent" in words_of(other)][:1]])
    problem = f"each row is one message (it has {names}), and flat message lists and trees are not supported"
    _stop(seen, f"{problem}; group them into rows of `messages` or, to take each as a document, {alone}")
