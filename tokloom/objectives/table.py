"""The objectives, by the name that `objective` takes."""

from tokloom.objectives.classify import CLASSIFY
from tokloom.objectives.contrastive import CONTRASTIVE
from tokloom.objectives.next_token import NEXT_TOKEN
from tokloom.objectives.objective import Objective
from tokloom.objectives.preference import PREFERENCE
from tokloom.objectives.prompt import PROMPTS
from tokloom.objectives.seq2seq import SEQ2SEQ

OBJECTIVES: dict[str, Objective] = {
    "next_token": NEXT_TOKEN,
    "preference": PREFERENCE,
    "prompt": PROMPTS,
    "contrastive": CONTRASTIVE,
    "seq2seq": SEQ2SEQ,
    "classify": CLASSIFY,
}
