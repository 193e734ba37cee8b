"""Small conversations, and results built from them."""

import tokloom
from tests.runs import SMOLLM2, build, write_jsonl, write_photo

ONE_TILE = {"image_max_len": 64}


def chat(*texts, **fields):
    """A record in which the user and the assistant say these in turn."""
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)], **fields}


def built(folder, rows, **keys):
    """All examples of these records under the chat preset. An image `N.png` is noise, sized by its N."""
    write_jsonl(folder / "data/rows.jsonl", rows)
    for name in {name for row in rows for name in row.get("images", ())}:
        number = int(name.removesuffix(".png"))
        write_photo(folder / "data" / name, number, (60 + 30 * (number % 4), 150 - 30 * (number % 3)))
    keys = {"source": "rows.jsonl", "tokenise__tokenizer": SMOLLM2, "encode__lazy": False, **keys}
    build(folder / "out", "chat", data=folder / "data", **keys)
    return tokloom.load(folder / "out", "all")


def supervised_texts(example, tokenizer):
    """The text of each run of labels, which must be the ids at those places."""
    runs = [[]]
    for token, label in zip(example.input_ids.tolist(), example.labels.tolist(), strict=True):
        assert label in (token, -100)
        if label == -100:
            runs.append([])
        else:
            runs[-1].append(label)
    return [tokenizer.decode(run) for run in runs if run]


def pictured(count):
    """Conversations of different lengths with no image, one or two."""
    names = [[f"{(at + extra) % 4}.png" for extra in range((at + 1) % 3)] for at in range(count)]
    return [
        chat("<image>" * len(own) + f"What is number {at}?", f"It is {at}" + ", yes" * (at % 4), images=own)
        for at, own in enumerate(names)
    ]
