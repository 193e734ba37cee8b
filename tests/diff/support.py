import contextlib
import io
import json

import numpy as np

import tokloom
from tests.report.conftest import sentence
from tests.runs import GPT2, build, write_jsonl
from tokloom.cli.main import main

KINDS = ("added", "removed", "changed", "moved")


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main(["diff", *map(str, words)])
    return out.getvalue()


def diff(*sides):
    return json.loads(printed(*sides, "--json", "--limit", "all"))


def counts(found):
    return tuple(found[kind] for kind in KINDS)


def rows(count):
    return [{"id": number, "text": sentence(number, 3 + number % 11)} for number in range(count)]


def result(folder, name, records, file="rows.jsonl", preset="corpus", **keys):
    """A run on these records, which are written where the last run's were."""
    write_jsonl(folder / "data" / file, records)
    source = {"path": file, "keep": ["id"], "ignore": ["filler"]}
    options = {"data": folder / "data", "source": source, "tokenise__tokenizer": GPT2, "export__formats": []}
    build(folder / name, preset, **options | keys)
    return folder / name


def by_id(folder):
    return {example.fields["id"]: example for example in tokloom.load(folder, "all")}


def expected(a, b):
    """What differs, by each record's `id` and from whole examples."""
    old, new = by_id(a), by_id(b)
    both, changed = old.keys() & new.keys(), {}
    for key in both:
        one, other = old[key], new[key]
        texts = [own.layout.stores.field(own.record, "text") for own in (one, other)]
        pictures = [[(image.hash, image.array().tobytes()) for image in own.images] for own in (one, other)]
        differs = {
            "text": texts[0] != texts[1],
            "ids": not np.array_equal(one.input_ids, other.input_ids),
            "labels": not np.array_equal(one.labels, other.labels),
            "images": pictures[0] != pictures[1],
            "truncation": one.cut != other.cut,
        }
        if any(differs.values()):
            changed[key, key] = [name for name in differs if differs[name]]
    moved = {(key, key) for key in both if old[key].split != new[key].split}
    added, removed = {(None, key) for key in new.keys() - both}, {(key, None) for key in old.keys() - both}
    return {"added": added, "removed": removed, "changed": changed, "moved": moved}


def reported(a, b, found):
    """The same, from the output of `tokloom diff`."""
    datasets = tokloom.load(a, "all"), tokloom.load(b, "all")

    def ids(record):
        sides = zip(datasets, (record["a"], record["b"]), strict=True)
        return tuple(side and dataset[side["example"]].fields["id"] for dataset, side in sides)

    assert counts(found) == tuple(len(found["records"][kind]) for kind in KINDS)
    listed = {kind: set(map(ids, found["records"][kind])) for kind in KINDS}
    return listed | {"changed": {ids(record): record["differs"] for record in found["records"]["changed"]}}
