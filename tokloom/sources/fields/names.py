"""Decides from their names which field is the text, the image and so on, and who speaks in a turn."""

import re
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from tokloom.core.errors import RecordError
from tokloom.core.settings import Fields
from tokloom.media.modalities import MODALITIES
from tokloom.sources.options import ERROR, OUTSIDE, SKIPPED, ReadOptions

# The usual names of each role, as `plain_name` gives them. An earlier group wins over a later one.
NAMES = {
    "text": (
        "text caption captions",
        "content comment sentence sentences raw description txt document story article body code alttext",
    ),
    "image": (
        "image images img imgs",
        "imagepath imagepaths imagename imagefile imagefilename imgpath jpg png webp",
    ),
    "split": ("split",),
    "group": (),
    "conversation": ("conversations conversation messages", "dialog dialogue chat turns texts"),
    "prompt": ("instruction", "prompt question query problem", "input inputs"),
    "answer": ("output response answer completion", "outputs solution target targets", "answers"),
    "system": ("system systemprompt", "systeminstruction"),
    "tools": ("tools functions",),
    "reasoning": ("reasoningcontent", "reasoning thinking"),
    "context": ("input context",),
    "history": ("history",),
    "kwargs": ("chattemplatekwargs",),
    "folder": ("filepath",),
    "video": ("video videos",),
    "audio": ("audio audios",),
}
# Those of the roles that only the other objectives have.
OTHER_NAMES = {
    "chosen": (
        "chosen chosenresponse responsechosen chosenanswer answerchosen chosenmessages",
        "preferred preferredoutput preferredresponse accepted",
    ),
    "rejected": (
        "rejected rejectedresponse responserejected rejectedanswer answerrejected rejectedmessages",
        "nonpreferredoutput dispreferred dispreferredresponse",
    ),
    "label": ("label ktotag ktolabel desirable",),
    "anchor": ("anchor query", "question queries"),
    "positive": (
        "positive positives pos positivepassages positivectxs positivedocument positiveimage "
        "positivemessages",
    ),
    "negative": (
        "negative negatives neg negs negativepassages negativectxs negativedocument negativeimage "
        "hardnegative hardnegatives hardnegativectxs negativemessages rejectedresponse",
    ),
    # A positive, where nothing likelier is there.
    "passage": ("document passage context", "documents passages docs candidates", "answer text response"),
    "class": ("label labels goldlabel class classlabel",),
    "score": ("score scores similarity similarityscore relatednessscore relevance rating reward",),
    "category": ("target sentiment category",),  # a class, where nothing likelier is there
    "input": ("inputtext sourcetext src", "document article dialogue text", "source"),
    "target": ("target targettext tgt", "summary highlights"),
}
# The names of a pair's two texts.
PAIRS = [
    *(
        (f"{stem}{first}", f"{stem}{second}")
        for stem in ("sentence", "text", "question")
        for first, second in ("12", "ab")
    ),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("text", "textpair"),
    *(("query", second) for second in ("passage", "document", "doc", "text")),
]
# Names that also occur beside plain documents, so that the values decide whether they name images.
MAYBE_IMAGE = (
    "filename",
    "filenames",
    "file",
    "path",
    "filepath",
    "photo",
    "picture",
    "imageid",
    "imageurl",
    "url",
)
TRANSCRIPT = ("transcription", "transcript")  # the text beside a clip
LANGUAGE = ("language", "lang", "locale")  # that is spoken in one
SPARSE_ROLES = ("system", "tools", "reasoning", "negative")  # which most rows may lack
EMPTY: tuple[Any, ...] = (None, "", [], {})
_GROUPS = {role: [frozenset(one.split()) for one in names] for role, names in (NAMES | OTHER_NAMES).items()}
USUAL = frozenset(MAYBE_IMAGE + TRANSCRIPT).union(*(group for role in NAMES for group in _GROUPS[role]))
USUAL_IN_HEADERS = USUAL.union(*(group for role in OTHER_NAMES for group in _GROUPS[role]), *PAIRS)


class Roles(NamedTuple):
    """The keys that may play each role. A row has a conversation, or a prompt and an answer, or a text."""

    text: tuple[str, ...]
    image: tuple[str, ...]
    split: tuple[str, ...]
    group: tuple[str, ...]
    conversation: tuple[str, ...]
    prompt: tuple[str, ...]
    answer: tuple[str, ...]
    system: tuple[str, ...]
    tools: tuple[str, ...]
    reasoning: tuple[str, ...]
    context: tuple[str, ...]
    history: tuple[str, ...]
    kwargs: tuple[str, ...]
    folder: tuple[str, ...]
    video: tuple[str, ...]
    audio: tuple[str, ...]
    document: str | None  # the text's key, where no other role is played
    numbered: bool  # `text` is caption_1, caption_2 and so on, each a record
    chosen: tuple[str, ...] = ()
    rejected: tuple[str, ...] = ()
    label: tuple[str, ...] = ()
    anchor: tuple[str, ...] = ()
    positive: tuple[str, ...] = ()
    negative: tuple[str, ...] = ()  # all of them, not readings of one
    input: tuple[str, ...] = ()
    target: tuple[str, ...] = ()
    text_pair: tuple[str, ...] = ()

    @property
    def media(self) -> tuple[str, ...]:
        return self.image + self.video + self.audio

    def played(self) -> dict[str, tuple[str, ...]]:
        """The keys of the roles that `fields` can name, where a row has them."""
        return {role: keys for role in Fields.__struct_fields__ if (keys := getattr(self, role))}


class Ambiguous(RecordError):
    pass


def two_readings(keys: Iterable[str], role: str, options: ReadOptions) -> str:
    both = " and ".join(f'"{key}"' for key in keys)
    return f"two readings: {both} could each be the {role}; set {options.option(f'fields.{role}')}"


@lru_cache(maxsize=4096)
def plain_name(key: str) -> str:
    return re.sub(r"[\W_]", "", key.casefold())


def given_names(fields: Fields) -> dict[str, tuple[str, ...]]:
    """The names that the user gave each role."""
    given = {role: names for role in fields.__struct_fields__ if (names := getattr(fields, role))}
    return {role: (names,) if isinstance(names, str) else names for role, names in given.items()}


@lru_cache(maxsize=64)
def sparse_names(fields: Fields) -> dict[str, str]:
    """The role of each name that the user gave one of SPARSE_ROLES."""
    return {
        name: role for role, names in given_names(fields).items() if role in SPARSE_ROLES for name in names
    }


def joined_key(names: tuple[str, ...]) -> str:
    """The key under which a row holds what a path or a list of names gives."""
    return " + ".join(names)


def _named(keys: tuple[str, ...], wanted: Iterable[str]) -> tuple[str, ...]:
    return tuple(key for key in keys if plain_name(key) in wanted)


def _find(keys: tuple[str, ...], fields: Fields, role: str) -> tuple[str, ...]:
    """The key that the user gave a role, or else those with a usual name that no given role has."""
    given = {role: joined_key(listed) for role, listed in given_names(fields).items()}
    if role in given:
        return (given[role],) if given[role] in keys else _named(keys, {plain_name(given[role])})
    taken = {plain_name(name) for other, name in given.items() if other != "group"}
    return next(filter(None, (_named(keys, group - taken) for group in _GROUPS[role])), ())


@lru_cache(maxsize=256)
def roles(keys: tuple[str, ...], fields: Fields, text_only: bool = False) -> Roles:
    names, given = {key: plain_name(key) for key in keys}, given_names(fields)
    named, find = partial(_named, keys), partial(_find, keys, fields)
    keys_of = {role: find(role) if role in ("text", "split") or not text_only else () for role in NAMES}
    if text_only and "text" not in given:
        keys_of["text"] = named({"text"}) or keys_of["text"]
    has_media = keys_of["image"] or keys_of["video"] or keys_of["audio"]
    if (keys_of["video"] or keys_of["audio"]) and "text" not in given:
        keys_of["text"] = named({"text", "caption", "captions"}) or named(TRANSCRIPT) or keys_of["text"]
    asked = given.keys() & {"prompt", "answer"}
    if "conversation" not in given and (given.keys() & {"text", "prompt"} or (asked and keys_of["prompt"])):
        keys_of["conversation"] = ()
    if not (keys_of["prompt"] or keys_of["conversation"] or "prompt" in given):
        # A text that has an answer is a question. Unasked, that is trusted only beside an image.
        if "answer" in given:
            keys_of["prompt"] = keys_of["text"]
        elif has_media and named(_GROUPS["answer"][0] | {"answers"}):
            keys_of["prompt"] = named({"text"})
    overruled = given.keys() & {"text", "conversation"} and not asked
    if overruled or not (keys_of["prompt"] and keys_of["answer"]):
        follows = "answer" in given and keys_of["conversation"]
        keys_of["prompt"], keys_of["answer"] = (), keys_of["answer"] if follows else ()
    if has_media and not keys_of["text"] and not keys_of["answer"] and "text" not in given:
        keys_of["text"] = named({"prompt"})
    if asked or "conversation" in given:
        keys_of["text"] = ()
    keys_of["context"] = tuple(key for key in keys_of["context"] if key not in keys_of["prompt"])
    keys_of["folder"] = keys_of["folder"] if named({"filename"}) == keys_of["image"] else ()
    several = tuple(key for key, name in names.items() if re.fullmatch(r"caption\d+", name))
    if numbered := bool(
        several and not keys_of["text"] and not given.keys() - {*MODALITIES, "split", "group"}
    ):
        keys_of["text"] = several
    alone = not numbered and sum(map(len, keys_of.values())) == len(keys_of["text"]) == 1
    return Roles(**keys_of, document=keys_of["text"][0] if alone else None, numbered=numbered)


@lru_cache(maxsize=256)
def document_key(keys: tuple[str, ...], options: ReadOptions) -> str | None:
    """The text's key, if a row with these keys is a plain document that needs no more thought."""
    names = (*options.ignore, *(name for listed in given_names(options.fields).values() for name in listed))
    if options.expects or options.keep or options.objective != "next_token":
        return None
    if not {ERROR, OUTSIDE, SKIPPED}.isdisjoint(keys) or "." in "".join(names):
        return None
    ignored = set(map(plain_name, options.ignore))
    keys = tuple(key for key in keys if plain_name(key) not in ignored)
    return roles(keys, options.fields, options.text_only).document


def conversation_key(keys: tuple[str, ...], options: ReadOptions) -> str | None:
    """The key of the messages in a row with these keys, if no other plays a role or needs a closer look."""
    given = given_names(options.fields)
    if not {ERROR, OUTSIDE, SKIPPED}.isdisjoint(keys) or given.keys() - {"conversation"}:
        return None
    used = roles(keys, options.fields)
    is_alone = len(used.conversation) == 1 and not any(used._replace(conversation=()))
    is_named = not given or options.fields.conversation in used.conversation  # and not by a path
    return used.conversation[0] if is_alone and is_named else None


def take(row: dict[str, Any], keys: tuple[str, ...], role: str, options: ReadOptions) -> Any:
    """Remove a role's value from the row. Two fields may play the role as long as they do not disagree."""
    if len(keys) < 2:
        return row.pop(keys[0], None) if keys else None
    values = {key: row.pop(key, None) for key in keys}
    filled = [key for key in keys if values[key] not in EMPTY]
    if any(values[key] not in (values[filled[0]], [values[filled[0]]]) for key in filled):
        raise Ambiguous(two_readings(map(str.strip, filled), role, options))
    return values[(filled or keys)[0]]


@lru_cache(maxsize=256)
def prompt_roles(keys: tuple[str, ...], fields: Fields) -> Roles:
    """As `roles`, where a prompt needs no answer."""
    find = partial(_find, keys, fields)
    prompt = () if fields.conversation else find("prompt")
    return roles(keys, fields)._replace(
        text=(),
        numbered=False,
        prompt=prompt,
        answer=(),
        context=tuple(key for key in find("context") if key not in prompt),
        conversation=() if fields.prompt and not fields.conversation else find("conversation"),
    )


@lru_cache(maxsize=256)
def preference_roles(keys: tuple[str, ...], fields: Fields) -> Roles:
    find, used = partial(_find, keys, fields), prompt_roles(keys, fields)
    if find("rejected") and not fields.label:
        return used._replace(chosen=find("chosen") or find("answer"), rejected=find("rejected"), reasoning=())
    return used._replace(answer=find("answer"), label=find("label"))


@lru_cache(maxsize=256)
def contrastive_roles(keys: tuple[str, ...], fields: Fields) -> Roles:
    """The image field is the anchor or the positive, whichever has no field of its own."""
    find, usual = partial(_find, keys, fields), roles(keys, fields)
    anchor, positive = find("anchor"), find("positive")
    if not fields.anchor and (fields.prompt or fields.text):
        anchor = find("prompt" if fields.prompt else "text")
    if not (anchor or positive):
        anchor, positive = _pair(keys, fields)
    anchor = anchor or usual.text or find("prompt") or (usual.conversation if positive else ())
    if not (positive or usual.image):
        positive = tuple(key for key in find("passage") if key not in anchor)
    negative = find("negative")
    if not fields.negative:
        negative += tuple(key for key in keys if re.fullmatch(r"(hard)?neg(ative)?\d+", plain_name(key)))
    return _without_words(usual)._replace(
        image=() if anchor and positive else usual.image,
        video=(),
        audio=(),
        numbered=usual.numbered and anchor == usual.text,
        anchor=anchor,
        positive=positive,
        negative=negative,
    )


def _without_words(used: Roles) -> Roles:
    unused = dict.fromkeys(NAMES.keys() - {*MODALITIES, "split", "group", "folder"}, ())
    return used._replace(**unused)  # type: ignore[arg-type]


def _pair(keys: tuple[str, ...], fields: Fields) -> tuple[tuple[str, ...], tuple[str, ...]]:
    taken = {plain_name(joined_key(names)) for names in given_names(fields).values()}
    found = ((_named(keys, {first} - taken), _named(keys, {second} - taken)) for first, second in PAIRS)
    return next(filter(all, found), ((), ()))


def is_score(key: str) -> bool:
    return plain_name(key) in _GROUPS["score"][0]


def is_label(key: str) -> bool:
    return plain_name(key) in _GROUPS["class"][0] | {"isselected"} or is_score(key)


@lru_cache(maxsize=256)
def classify_roles(keys: tuple[str, ...], fields: Fields) -> Roles:
    """A pair, or else a conversation or a prompt with its answer, or else a text or a prompt alone."""
    find = partial(_find, keys, fields)
    label = find("label") if fields.label else find("class") or find("score") or find("category")
    keys = tuple(key for key in keys if key not in label)
    used, find = roles(keys, fields)._replace(label=label), partial(_find, keys, fields)
    text, second = (find("text"), find("text_pair")) if fields.text_pair else _pair(keys, fields)
    if second and (fields.text_pair or not (fields.prompt or fields.answer or fields.conversation)):
        return _without_words(used)._replace(text=text or find("prompt"), text_pair=second)
    if used.conversation or used.prompt:
        return used._replace(text=())
    return _without_words(used)._replace(text=used.text or find("prompt"))


@lru_cache(maxsize=256)
def seq2seq_roles(keys: tuple[str, ...], fields: Fields, with_audio: bool = True) -> Roles:
    """Audio or an input with a target, or else a prompt and its answer, or one exchange of a conversation."""
    used, find = roles(keys, fields), partial(_find, keys, fields)
    if with_audio and used.audio and not (fields.input or used.conversation or used.prompt):
        target = find("target") if fields.target else used.text or find("target") or find("answer")
        return _without_words(used)._replace(target=target)
    if not (fields.input or fields.target) and (used.prompt or fields.conversation):
        return used._replace(text=())
    given = find("text") if fields.text and not fields.input else find("input") or find("prompt")
    target = find("target") or find("answer")
    if given and target:
        return _without_words(used)._replace(input=given, target=target)
    return used._replace(text=())


# Names are as `plain_name` gives them. A `call` is an assistant's turn whose content is a tool call.
ROLE_KEYS = ("role", "from", "speaker")
ROLES = {
    name: role
    for role, names in {
        "system": "system developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt bot model ai bard bing",
        "tool": "tool observation function functionresponse toolresponse ipython",
        "call": "functioncall toolcall",
    }.items()
    for name in names.split()
}

# Each flag's value for a supervised turn.
FLAGS = {
    **dict.fromkeys(("weight", "loss", "train", "training", "trainable", "supervise", "supervised"), True),
    **dict.fromkeys(("lossmask", "steplossmask", "lossweight", "lossscale"), True),
    **dict.fromkeys(("computeloss", "calculateloss", "outputwithloss"), True),
    **dict.fromkeys(("masked", "noloss", "skiploss", "ignoreloss"), False),
}
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def truth(value: Any) -> bool | None:
    """A boolean, or 0 or 1, also as a table spells them. None for any other value."""
    return _TRUTHS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def speaker(value: Any) -> str | None:
    """The role of a value that is a turn."""
    for key, name in value.items() if isinstance(value, dict) else ():
        if isinstance(name, str) and plain_name(str(key)) in ROLE_KEYS:
            return ROLES.get(plain_name(name[:40]))
    return None


def is_turns(value: Any) -> bool:
    """Whether a value is a turn, or a list that starts with one."""
    return speaker(value[0] if isinstance(value, list) and value else value) is not None
