"""Steps and seen records against what real loaders gave."""

import json
import random
from collections import Counter
from itertools import islice

import pytest

import tokloom
from tests.objectives.support import made, pairs, triplets
from tests.report.conftest import sentence
from tests.runs import GPT2, SMOLLM2, build, write_jsonl
from tests.training.support import built, chat, pictured
from tokloom.cli.main import main
from tokloom.core.errors import UserError

ROWS = {
    "next_token": [chat(f"Say w{n}x.", "Yes. " * (n % 9) + "Done.") for n in range(40)],
    "preference": [row | {"chosen": f"w{n}x"} for n, row in enumerate(pairs(25))],
    "contrastive": [
        row | {"query": f"w{n}x", "positive": f"passage {n % 9}"} for n, row in enumerate(triplets(25))
    ],
}


def documents(path, numbers):
    return write_jsonl(
        path, [{"text": f"{sentence(n, 5 + 13 * n % 60)} w{n}x {sentence(n, n % 30)}"} for n in numbers]
    )


def corpus(out, data, **keys):
    keys = {
        "tokenise__tokenizer": GPT2,
        "sample__val_share": 0,
        "pack__max_len": 48,
        "export__formats": [],
        **keys,
    }
    build(out, "corpus", data=data, **keys)
    return out


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("steps")
    for objective, rows in ROWS.items():
        keys = {"pack__max_len": 160} if objective == "next_token" else {}
        made(root / objective, objective, rows, sample__val_share=0.1, **keys)
    corpus(root / "corpus/out", documents(root / "corpus/data/a.jsonl", range(40)).parent)
    return root


def train(out, chance, state=None, shape=None):
    """One run, on ranks of its own. For each step, every rank's batch; and the loader of rank 0."""
    size, batch_size, drop_last = shape or (chance.randint(1, 4), chance.randint(1, 3), chance.random() < 0.3)
    options = {"world_size": size, "batch_size": batch_size, "drop_last": drop_last}
    loaders = [
        tokloom.loader(out, rank=rank, num_workers=chance.choice([0, 0, 0, 0, 1, 2]), **options)
        for rank in range(size)
    ]
    for loader in loaders:
        if state:
            loader.load_state_dict(state)
        if chance.random() < 0.3 and loader.schedule.steps_left > 1:
            next(iter(loader))  # a look at a batch is no step
    steps, wanted = [], chance.randint(1, 2 + len(loaders[0]))
    while len(steps) < wanted:
        steps += zip(*(list(islice(loader, wanted - len(steps))) for loader in loaders), strict=True)
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    return steps, loaders[0]


def saved(loader, path):
    path.write_text(json.dumps(loader.state_dict()))
    return path


def origins(step):
    return [
        (rank, origin._asdict()) for rank, batch in enumerate(step) for row in batch.origins for origin in row
    ]


def ids_of(batch):
    return (batch.get("chosen") or batch.get("anchor") or batch)["input_ids"].tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["corpus", *ROWS])
def test_show_and_find_name_just_what_the_loaders_gave(results, tmp_path, as_json, name, seed):
    out, chance, steps, state = results / name / "out", random.Random(f"{name}{seed}"), [], None
    shape = (seed + 1, 2, bool(seed % 2)) if name == "contrastive" else None  # whose order depends on it
    for _ in range(3):
        more, loader = train(out, chance, state, shape)
        steps, state = steps + more, json.loads(saved(loader, tmp_path / "state.json").read_text())
    assert state["step"] == len(steps)
    for number, step in enumerate(steps):
        shown = as_json("show", out, "--step", number, "--state", tmp_path / "state.json")
        assert [(one["rank"], one["origin"]) for one in shown] == origins(step)

    # The reference is the text of the batches themselves.
    decode = tokloom.load(out).decode
    rows = [
        (at, rank, decode(ids))
        for at, step in enumerate(steps)
        for rank, batch in enumerate(step)
        if not batch.is_filler
        for ids in ids_of(batch)
    ]
    hits = as_json("find", out, r"w\d+x", "--regex", "--state", tmp_path / "state.json")
    assert len(hits) in (25, 40) and any(hit["steps"] for hit in hits)
    for hit in hits:
        visits = {(one["step"], one["rank"]) for one in hit["visits"]}
        holding = {(at, rank) for at, rank, text in rows if hit["match"] in text}
        with_record = {
            (at, rank)
            for at, step in enumerate(steps)
            for rank, origin in origins(step)
            if origin == hit["origin"]
        }
        is_cut = name == "corpus" and not holding  # by a row's end, unless it was never given
        assert visits <= with_record if is_cut else visits == holding
        assert hit["steps"] == sorted({step for step, _ in visits})


def test_a_step_after_the_state_is_what_the_loader_goes_on_to_give(results, tmp_path, as_json, run_command):
    loader = tokloom.loader(out := results / "corpus/out", batch_size=2)
    batches = iter(loader)
    list(islice(batches, 3))
    state = saved(loader, tmp_path / "state.json")
    for number, batch in enumerate(batches, 3):
        shown = as_json("show", out, "--step", number, "--state", state)
        assert [(one["rank"], one["origin"]) for one in shown] == origins([batch]) and shown[0]["is_ahead"]
    assert "if the run went on unchanged" in run_command("show", out, "--step", 3, "--state", state)
    assert "give a later state" in run_command("show", out, "--step", len(loader), "--state", state, status=2)


def test_epochs_that_are_left_early_count_their_steps(results, tmp_path, as_json):
    loader, steps = tokloom.loader(out := results / "corpus/out", batch_size=3), []
    for epoch in (0, 4, 4, 2):
        loader.set_epoch(epoch)
        steps += islice(loader, 2)
    for number, batch in enumerate(steps):
        shown = as_json("show", out, "--step", number, "--state", saved(loader, tmp_path / "state.json"))
        assert [(one["rank"], one["origin"]) for one in shown] == origins([batch])


def test_a_wrong_state_is_refused(results, tmp_path, run_command):
    out, path = results / "corpus/out", tmp_path / "state.json"
    state = tokloom.loader(out).state_dict()
    first_release = {key: state[key] for key in ("data", "split", "seed", "shuffle", "epoch", "row")}
    for text, fix in {
        json.dumps(state | {"data": "0"}): "give the result that was trained on",
        json.dumps(state | {"batch_size": 0}): "do not fit together",
        json.dumps(first_release): "did not count its steps",
        "[1]": "json.dump(loader.state_dict(), file)",
    }.items():
        path.write_text(text)
        assert fix in run_command("show", out, "--step", 0, "--state", path, status=2)
    assert "go together" in run_command("show", out, "--step", 0, status=2)


def test_a_state_of_the_first_release_resumes_and_knows_what_was_seen(results, tmp_path):
    loader, resumed = (tokloom.loader(results / "corpus/out", batch_size=2) for _ in range(2))
    list(islice(loader, 4))
    resumed.load_state_dict(
        {key: loader.state_dict()[key] for key in ("data", "split", "seed", "shuffle", "epoch", "row")}
    )
    assert resumed.save_seen(tmp_path / "a") == loader.save_seen(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert len(list(resumed)) == len(loader) - 4 and resumed.state_dict()["step"] is None


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"isolation": "flash"}])
def test_origins_follow_the_rows_of_the_tensors(tmp_path, options):
    examples = built(tmp_path, pictured(9), image_max_len=64, sample__val_share=0, pack__max_len=300)
    by_origin, count = {one.origin: one.input_ids.tolist() for one in examples}, 0
    for batch in tokloom.loader(tmp_path / "out", batch_size=2, **options):
        for row, own in zip(batch["input_ids"].tolist(), batch.to("cpu").origins, strict=True):
            ids = [token for origin in own for token in by_origin[origin]]
            assert row[: len(ids)] == ids
            count += len(own)
    assert count == 9


def texts_of(out, given=None):
    """Each record's text, as often as it is there."""
    examples = tokloom.load(out)
    return Counter(examples.decode(one.text_ids) for one in examples if given is None or one.origin in given)


def given_in(steps):
    return {origin for step in steps for batch in step for row in batch.origins for origin in row}


@pytest.mark.parametrize("seed", range(4))
def test_after_a_resume_on_changed_data_no_record_is_repeated_or_missed(tmp_path, seed):
    chance, data, seen = random.Random(seed), tmp_path / "data", tmp_path / "seen.jsonl"
    numbers = [*range(150), *range(20)]  # with copies, which are kept
    documents(data / "a.jsonl", numbers)
    keys, trained = {"source": ["a.jsonl"], "sample__dedup": False}, Counter()
    for phase in range(3):
        out = corpus(tmp_path / "out", data, **keys)
        loaders = [
            tokloom.loader(out, rank=rank, world_size=phase + 1, batch_size=2) for rank in range(phase + 1)
        ]
        count = chance.randint(1, 5) if phase < 2 else None
        steps = list(zip(*(list(islice(loader, count)) for loader in loaders), strict=True))
        trained += texts_of(out, given_in(steps))
        assert loaders[-1].save_seen(seen).records == len(given_in(steps))
        # Every line moves, a source joins, and the same file of seen records is used again.
        if phase < 2:
            documents(data / "a.jsonl", numbers := [200 + phase, *numbers])
            documents(data / "b.jsonl", range(300, 310))
            keys |= {"source": ["a.jsonl", "b.jsonl"], "filter__exclude": [str(seen)]}
    assert trained == texts_of(corpus(tmp_path / "whole", data, **keys | {"filter__exclude": []}))


def test_the_copy_that_was_seen_goes_and_a_ban_takes_no_other(tmp_path):
    data = documents(tmp_path / "data/a.jsonl", [1, 2, 1, 1, 3]).parent
    keys = {"source": "a.jsonl", "sample__dedup": False, "pack": {"strategy": "pad", "max_len": 128}}
    loader = tokloom.loader(corpus(tmp_path / "one", data, **keys), batch_size=1, seed=1)
    lines = set()
    for batch in loader:
        lines.add(line := batch.origins[0][0].line)
        if line in (3, 4):
            break
    loader.save_seen(tmp_path / "seen")
    (tmp_path / "ban.txt").write_text(f"a.jsonl:{line}\n")
    out = corpus(
        tmp_path / "two", data, **keys, filter__exclude=[str(tmp_path / "ban.txt"), str(tmp_path / "seen")]
    )
    assert {one.origin.line for one in tokloom.load(out)} == {1, 2, 3, 4, 5} - lines


@pytest.mark.parametrize("dedup", [True, "near"])
def test_a_duplicate_does_not_take_a_seen_records_place(tmp_path, dedup):
    chance = random.Random(0)
    texts = [" ".join(f"w{chance.randrange(10**6)}" for _ in range(100)) for _ in range(6)]
    copies = [text + " again" * (dedup == "near") for text in texts]
    write_jsonl(tmp_path / "data/a.jsonl", [{"text": text} for text in texts + copies])
    keys = {"sample__dedup": dedup, "pack": {"strategy": "pad", "max_len": 1024}}
    loader = tokloom.loader(corpus(tmp_path / "one", tmp_path / "data", **keys), batch_size=1)
    given = given_in([islice(loader, 2)])
    loader.save_seen(tmp_path / "seen.jsonl")
    out = corpus(tmp_path / "two", tmp_path / "data", **keys, filter__exclude=[str(tmp_path / "seen.jsonl")])
    assert {one.origin for one in tokloom.load(out)} == {
        one.origin for one in tokloom.load(tmp_path / "one")
    } - given


def test_seen_records_with_images_and_other_ones_with_their_text(tmp_path):
    rows = [chat("<image>What?", "This.", images=[f"{n}.png"]) for n in range(4)]
    keys = {
        "image_max_len": 64,
        "sample__val_share": 0,
        "pack__strategy": "pad",
        "tokenise__tokenizer": SMOLLM2,
    }
    built(tmp_path, rows, **keys)
    given = given_in([islice(loader := tokloom.loader(tmp_path / "out", batch_size=1), 2)])
    loader.save_seen(tmp_path / "seen.jsonl")
    left = built(tmp_path, rows[::-1], **keys, filter__exclude=[str(tmp_path / "seen.jsonl")])
    assert {one.images[0].place for one in left} == {f"{n}.png" for n in range(4)} - {
        f"{one.index}.png" for one in given
    }


def test_no_record_is_held_out_once_its_image_was_trained_on(tmp_path):
    """Each image has too many records for the share, but its unseen ones are few enough."""
    rows = [chat(f"<image>Question {n}?", "This.", images=[f"{n % 12}.png"]) for n in range(120)]
    keys = {"image_max_len": 64, "sample": {"val_share": 0.08, "split_seed": 2}, "encode__lazy": True}
    assert {one.split for one in built(tmp_path, rows, **keys, pack__strategy="pad")} == {"train"}
    given = given_in([islice(loader := tokloom.loader(tmp_path / "out", batch_size=1), 90)])
    loader.save_seen(tmp_path / "seen.jsonl")
    (tmp_path / "listed.txt").write_text("".join(f"{origin}\n" for origin in given))
    for name in ("listed.txt", "seen.jsonl"):
        left = built(tmp_path, rows, **keys, filter__exclude=[str(tmp_path / name)])
        assert (len(left), {one.split for one in left}) == (30, {"train"})
    # With more records the share has room for a whole group, and only `save_seen` says what was trained on.
    rows += [chat(f"Question {n}?", "That.") for n in range(100)]
    for name, splits in (("listed.txt", {"train", "val"}), ("seen.jsonl", {"train"})):
        left = built(tmp_path, rows, **keys, filter__exclude=[str(tmp_path / name)])
        assert {one.split for one in left if one.images} == splits


def test_a_document_that_was_seen_in_part(results, tmp_path):
    loader, tokens = tokloom.loader(out := results / "corpus/out", batch_size=4), Counter()
    assert loader.save_seen(tmp_path / "none") == (0, 0)
    assert (
        len(
            tokloom.load(
                corpus(tmp_path / "all", out.parent / "data", filter__exclude=[str(tmp_path / "none")])
            )
        )
        == 40
    )
    for piece in (piece for batch in islice(loader, 8) for row in batch.pieces for piece in row):
        tokens[piece.origin.line] += piece.stop - piece.start
    whole = {one.origin.line for one in tokloom.load(out) if tokens[one.origin.line] == len(one.input_ids)}
    assert 0 < len(whole) < len(tokens)
    for in_part, wanted in ((True, set(tokens)), (False, whole)):
        assert loader.save_seen(tmp_path / "seen", in_part=in_part) == (len(wanted), len(tokens) - len(whole))
        assert {json.loads(line)["line"] for line in (tmp_path / "seen").read_text().splitlines()} == wanted


def test_in_a_later_epoch_all_is_seen_unless_only_that_one_counts(results, tmp_path):
    loader = tokloom.loader(results / "preference/out", batch_size=2)
    everything, again = given_in([loader]), given_in([islice(loader, 3)])
    assert loader.save_seen(tmp_path / "seen").records == len(everything)
    assert loader.save_seen(tmp_path / "seen", this_epoch=True).records == len(again) == 6


def test_the_out_of_tokenise_is_resumed_by_origin(tmp_path):
    path = documents(tmp_path / "a.jsonl", range(30))
    main(
        [
            "tokenise",
            str(path),
            str(tmp_path / "one"),
            "--tokenizer",
            GPT2,
            "--max-seq-length",
            "128",
            "--num-workers",
            "1",
        ]
    )
    given = given_in([islice(loader := tokloom.loader(tmp_path / "one", batch_size=2), 4)])
    loader.save_seen(tmp_path / "seen")
    words = ["--tokenizer", GPT2, "--num-workers", "1", "-S", f"filter.exclude=[{tmp_path / 'seen'}]"]
    main(["tokenise", str(path), str(tmp_path / "two"), *words])
    assert {one.origin.line for one in tokloom.load(tmp_path / "two", "all")} == set(range(1, 31)) - {
        one.line for one in given
    }


def test_a_held_out_loader_or_one_that_accelerate_runs_has_no_seen_records(results, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    loader = tokloom.loader(results / "corpus/out")
    next(iter(accelerate.Accelerator(cpu=True).prepare(loader)))
    with pytest.raises(UserError, match="call it on the training loader"):
        tokloom.loader(results / "next_token/out", "val").save_seen(tmp_path / "seen")
    with pytest.raises(UserError, match="loop over the loader itself"):
        loader.save_seen(tmp_path / "seen")
