"""Small records of each objective."""

from tests.sources.messages import said
from tests.training.support import built

ASK = said("user", "Snow?")
WHITE, PINK = said("assistant", "White."), said("assistant", "Pink, I think.")


def pairs(count, **fields):
    return [
        {
            "prompt": f"What is {at} + 1?",
            "chosen": f"It is {at + 1}.",
            "rejected": "No idea" + "!" * at,
            **fields,
        }
        for at in range(count)
    ]


def labelled(count):
    return [{"prompt": f"Is {at} even?", "completion": "Yes.", "label": at % 2 == 0} for at in range(count)]


def questions(count):
    return [
        {"prompt": "Think. " * (at % 3) + f"What is {at} + 1?", "answer": str(at + 1)} for at in range(count)
    ]


def prompts(count):
    return [{"prompt": row["prompt"]} for row in questions(count)]


def triplets(count):
    return [
        {"query": f"query {at}", "positive": f"passage {at}", "negative": f"other {at}"}
        for at in range(count)
    ]


def made(folder, objective, rows, **keys):
    return built(folder, rows, objective=objective, **keys)


def official(words, messages, **options):
    return words.apply_chat_template(messages, return_dict=False, **options)
