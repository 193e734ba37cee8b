"""`next_token`: documents, captions and conversations, whose examples are packed into rows."""

from tokloom.core.settings import TokeniseSettings
from tokloom.objectives.objective import Objective
from tokloom.tokenizer.profile import Profile


def _prefixes(settings: TokeniseSettings, profile: Profile) -> tuple[str, str]:
    return settings.prefix or (profile.prefixes[0] if profile.is_jina else ""), ""


NEXT_TOKEN = Objective(
    roles=lambda kind, count: [],
    prefixes=_prefixes,
    examples=lambda sequences, count: count,
    members=lambda count, examples, number: [number],
    figures=lambda counted: {},
    fields=("text", "conversation", "prompt", "answer", "reasoning", "system", "tools"),
    train_on=("assistant", "last", "all"),
    packs=True,
)
