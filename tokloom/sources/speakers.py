"""The words by which data sets say who speaks in a turn, and whether the turn is supervised."""

from typing import Any

from tokloom.sources.fields import plain_name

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
