"""Near-duplicates, against exact Jaccard similarity and against copies of real photos."""

import gzip
import itertools
import json
import random
import textwrap

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tests.curation.support import Curated, jaccard, prose, shingles
from tests.runs import tree, write_jsonl
from tests.training.support import chat
from tokloom import UserError
from tokloom.curation import common, minhash, similar
from tokloom.curation.similar import Groups
from tokloom.curation.words import words_of

NEAR = {"sample__dedup": "near"}


def edited(text, share, draw):
    return " ".join(
        f"edit{draw.random()}"[:9].replace(".", "") if draw.random() < share else word
        for word in text.split()
    )


def test_words_are_those_of_a_plain_reading():
    texts = ["", "Ｓtraße, STRASSE_x", "...", "नमस्ते दुनिया", "我爱你 東京へ行きます", "a1 b"]
    wanted = ["", "strasse strasse x", "", "नमस्ते दुनिया", "我 爱 你 東 京 へ 行 きます", "a1 b"]
    words = words_of(texts)
    found = [
        [words.quote(at, first, 1) for first in range(count)] for at, count in enumerate(words.hashes.lengths)
    ]
    assert found == [text.split() for text in wanted]
    assert len(set(words.hashes.values.tolist())) == len({word for own in found for word in own})
    assert words.ngrams(3).lengths.tolist() == [0, 1, 0, 0, 6, 0]


def test_groups_are_the_connected_components_in_whatever_order_pairs_come():
    pairs, groups = np.random.default_rng(0).integers(0, 3000, (2, 2500)), Groups(3000)
    for part in np.array_split(pairs, 7, axis=1):
        groups.join(part)
    _, wanted = connected_components(coo_array((np.ones(2500), tuple(pairs)), (3000, 3000)), directed=False)
    assert groups.of_all().tolist() == np.unique(wanted, return_index=True)[1][wanted].tolist()


@pytest.mark.slow
def test_merges_follow_the_exact_jaccard_similarity_of_all_pairs(tmp_path):
    draw = random.Random(0)
    texts = [prose(seed, draw.choice([40, 150, 400])) for seed in range(300)]
    texts += [edited(text, draw.choice([0.005, 0.01, 0.04, 0.1, 0.12, 0.14]), draw) for text in texts]
    sets = list(map(shingles, texts))
    exact = {(a, b): jaccard(sets[a], sets[b]) for a, b in itertools.combinations(range(600), 2)}
    merged = {(kept - 1, line - 1) for line, kept in Curated(tmp_path, texts, **NEAR).repeats.items()}
    alike = {pair for pair, similarity in exact.items() if similarity > 0.85}
    assert len(alike) > 80 and len(alike & merged) >= 0.97 * len(alike)
    assert sum(0.25 < similarity < 0.4 for similarity in exact.values()) > 30
    assert min(exact[pair] for pair in merged) > 0.55
    signatures = minhash.signatures_of(texts)[:, : minhash.HASHES]
    errors = (signatures[:300] == signatures[300:]).mean(axis=1) - [exact[at, at + 300] for at in range(300)]
    assert abs(errors.mean()) < 0.01 and errors.std() < 0.05


@pytest.mark.slow
def test_near_copies_planted_in_the_corpus_are_found(tmp_path, data):
    corpus, draw = sorted((data / "text/corpus").iterdir()), random.Random(0)
    (tmp_path / "data").mkdir()
    originals = []
    for path in corpus:
        (tmp_path / "data" / path.name).symlink_to(path)
        originals += draw.sample(
            [json.loads(line)["text"] for line in gzip.decompress(path.read_bytes()).splitlines()], 150
        )
    changes = [
        lambda text: "Mirrored on another site, 3 May\n" + text.partition("\n")[2],
        lambda text: textwrap.fill(text, 50, break_long_words=False).replace(" ", "  "),
        lambda text: edited(text, 0.01, draw),
    ]
    copies = [change(text) for text, change in zip(originals, itertools.cycle(changes))]
    write_jsonl(tmp_path / "data/z.jsonl", [{"text": text} for text in copies])
    done = Curated(tmp_path, source=".", runtime__workers=2, **NEAR)
    found = {row["index"] for row in done.duplicates if row["file"] == "z.jsonl"}
    pairs = enumerate(zip(originals, copies, strict=True))
    alike = {at for at, pair in pairs if jaccard(*map(shingles, pair)) > 0.85}
    for kind in range(3):
        own = {at for at in alike if at % 3 == kind}
        assert len(own) > 200 and len(own & found) >= 0.97 * len(own)


def test_small_buckets_and_more_workers_give_the_same_bytes(tmp_path, monkeypatch):
    draw = random.Random(1)
    texts = [edited(prose(draw.randrange(900), 200), 0.01, draw) for _ in range(2500)]
    keys = {"filter__min_chars": 870, "sample__val_share": 0.2, **NEAR}
    assert Curated(tmp_path, texts, **keys).counts["duplicates"] > 500
    whole = tree(tmp_path / "out")
    monkeypatch.setattr(similar, "BUCKET_SHARE", 2**-13)
    monkeypatch.setattr(similar, "COMPARED_VALUES", 2**15)
    Curated(tmp_path, runtime__workers=2, runtime__work_dir=tmp_path / "other", **keys)
    assert tree(tmp_path / "out") == whole
    assert len(list((tmp_path / "other").glob("shards/*/pairs.npy"))) > 2


def test_a_record_whose_words_would_not_fit_in_memory_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"a record of up to 15 MB needs about 1\.0 GB"):
        Curated(tmp_path, ["word " * 3_000_000], runtime__max_memory_gb=0.8, **NEAR)


@pytest.mark.parametrize(("dedup", "end"), [(True, ""), ("near", " too")])
def test_the_held_out_copy_is_kept_and_named(tmp_path, dedup, end):
    splits = ["train", "val", "test", "test", "train"]
    write_jsonl(tmp_path / "data/val.jsonl", [{"text": prose(1) + end}])
    rows = [*({"text": prose(0) + end * at, "split": split} for at, split in enumerate(splits)), prose(1)]
    done = Curated(tmp_path, rows, source=["rows.jsonl", "val.jsonl"], sample__dedup=dedup)
    assert done.splits == {3: 2, 1: 1} and done.repeats == {1: 3, 2: 3, 4: 3, 5: 3, 6: 1}
    assert done.duplicates[-1] == {
        "source": "rows.jsonl",
        "file": "rows.jsonl",
        "index": 5,
        "line": 6,
        "reason": "near-duplicate" if end else "exact duplicate",
        "repeats": {"source": "val.jsonl", "file": "val.jsonl", "index": 0, "line": 1},
    }


def test_of_copies_that_draw_different_splits_the_held_out_one_is_kept(tmp_path):
    texts = [prose(at // 2) + " too" * (at % 2) for at in range(60)]
    drawn = Curated(tmp_path, texts, sample__val_share=0.5).splits
    wanted = [max(line, line + 1, key=drawn.get) for line in range(1, 60, 2)]
    assert Curated(tmp_path, sample__val_share=0.5, **NEAR).lines == wanted != list(range(1, 60, 2))


def test_a_filtered_record_hides_no_copy_and_short_texts_match_only_exactly(tmp_path):
    rows = [prose(0), prose(0) + " longer", "2 + 3", "2 - 3", "2 + 3", "", "?"]
    done = Curated(
        tmp_path, [{"text": text, "n": at} for at, text in enumerate(rows)], filter__where=["n > 0"], **NEAR
    )
    assert done.repeats == {5: 3}


def test_a_shared_system_prompt_or_a_shared_prompt_makes_no_duplicates(tmp_path):
    rows = [chat(prose(at, 20), prose(at + 9, 20) + end) for at, end in [(1, ""), (2, ""), (1, " Yes.")]]
    for row in rows:
        row["messages"].insert(0, {"role": "system", "content": prose(0, 2000)})
    assert Curated(tmp_path, rows, **NEAR).repeats == {3: 1}
    answers = [(1, 2, ""), (3, 4, ""), (2, 1, ""), (1, 2, " Please.")]
    rows = [
        {"prompt": prose(0, 2000) + end, "chosen": prose(a, 20), "rejected": prose(b, 20)}
        for a, b, end in answers
    ]
    assert Curated(tmp_path, rows, objective="preference", **NEAR).repeats == {4: 1}
    rows = [{"prompt": prose(0), "completion": prose(1), "label": label} for label in (True, False, True)]
    assert Curated(tmp_path, rows, objective="preference", **NEAR).repeats == {3: 1}


def test_questions_are_judged_without_the_text_that_many_share(tmp_path, monkeypatch):
    passage, ending = prose(0, 300), prose(1, 300)
    rows = [chat(f"{passage}\n{prose(at, 6)}?", "Yes.") for at in range(2, 8)]
    rows += [chat(f"{passage} Is {at} more than {20 - at} here?", "No.") for at in range(6)]
    rows += [chat(prose(9, 40), f"{prose(at, 8)} {ending}") for at in range(10, 16)]
    rows += [
        chat(f"{passage} {prose(20, 60)}", prose(21, 60)),
        chat(prose(22, 300), "A"),
        chat(prose(22, 300), "B"),
    ]
    copies = [
        chat(f"{passage.upper()}  {prose(2, 6)}", "yes"),
        chat(f"{passage} {prose(20, 60)} too", prose(21, 60)),
    ]
    assert Curated(tmp_path, rows + copies, **NEAR).repeats == {22: 1, 23: 19}
    monkeypatch.setattr(common, "BUCKET_SHARE", 2**-17)
    assert Curated(tmp_path, runtime__work_dir=tmp_path / "other", **NEAR).repeats == {22: 1, 23: 19}
    assert len(list((tmp_path / "other").glob("shards/*/common.npy"))) > 3


@pytest.mark.parametrize(
    "as_row", [lambda text: text, lambda text: chat("Write it.", text), lambda text: chat(text, "Yes.")]
)
@pytest.mark.parametrize(
    "forms",
    [
        ["12 + 4", "12 - 4", "12 * 4", "12 / 4"],
        ["a+b", "a-b", "a*b", "a/b"],
        ["left < right", "left <= right", "left == right", "left != right"],
        ["f(x)", "f(-x)", "f(!x)", "f(~x)"],
        ["$5", "€5", "5%"],
        ["def add(): total+part", "def times(): total*part"],
    ],
)
def test_texts_that_differ_in_an_operator_stay_and_their_copies_go(tmp_path, as_row, forms):
    rows = [as_row(f"{prose(0, 100)} {form} {prose(1, 100)}") for form in forms]
    count = len(rows)
    assert Curated(tmp_path, rows * 2, **NEAR).repeats == {count + at: at for at in range(1, count + 1)}


def test_a_pages_hyphens_and_emphasis_are_no_operators(tmp_path):
    pages = [f"{prose(0)} {end}" for end in ("well-known and/or new!", "**well known** and or new.")]
    assert Curated(tmp_path, pages, **NEAR).repeats == {2: 1}


@pytest.fixture(scope="module")
def photos(tmp_path_factory, either):
    """A folder with each photo and a half-size copy of low quality, and how many photos there are."""
    folder = tmp_path_factory.mktemp("photos")
    paths = sorted(
        [*either.path("images", "flickr8k/Images").iterdir(), *either.folder.glob("coco/**/*.jpg")]
    )
    for at, path in enumerate(paths):
        quality = 30 if path.name == "brick.png" else 15  # a fine texture, whose limit docs/curation.md gives
        (folder / f"{at}.jpg").write_bytes(path.read_bytes())
        with Image.open(path) as image:
            image.resize((image.width // 2, image.height // 2)).save(
                folder / f"copy{at}.jpg", quality=quality
            )
    return folder, len(paths)


def test_copies_of_photos_share_a_split_and_no_two_photos_are_merged(tmp_path, either, photos):
    folder, count = photos
    names = [f"{prefix}{at}.jpg" for prefix in ("", "copy") for at in range(count)]
    keys = {"data": folder, "sample__val_share": 0.3, "sample__test_share": 0.3, "runtime__workers": 2}
    write_jsonl(folder / "rows.jsonl", [{"image": name, "text": name} for name in names])
    splits = list(Curated(tmp_path, **keys, **NEAR).splits.values())
    assert count == either.value(14, 373) and splits[:count] == splits[count:] and set(splits) == {0, 1, 2}
    splits = list(Curated(tmp_path, **keys).splits.values())
    assert splits[:count] != splits[count:]

    write_jsonl(folder / "rows.jsonl", [{"image": name, "text": "A photo."} for name in names])
    pairs = sorted(map(sorted, Curated(tmp_path, **keys, **NEAR).repeats.items()))
    assert pairs == [[line, line + count] for line in range(1, count + 1)]


def test_a_copy_of_a_photo_that_the_source_holds_out_leaves_train(tmp_path, photos):
    listed = [("copy0", "a", "train"), ("0", "b", "test"), ("1", "c", "train"), ("copy1", "c", "val")]
    rows = [{"image": f"{name}.jpg", "text": text, "split": split} for name, text, split in listed]
    write_jsonl(photos[0] / "held.jsonl", [*rows, {"image": "2.jpg", "text": "c"}])
    done = Curated(tmp_path, data=photos[0], source="held.jsonl", sample__max_leaked=1, **NEAR)
    assert done.splits == {2: 2, 4: 1, 5: 0} and done.repeats == {1: 2, 3: 4}


def test_pages_in_one_layout_and_plain_colours_are_different_images(tmp_path):
    (tmp_path / "data").mkdir()
    images = [Image.new("RGB", (600, 800), colour) for colour in ["red", "green", "#f00000", *["white"] * 12]]
    for at, page in enumerate(images[4:]):
        ImageDraw.Draw(page).text(
            (40, 40), textwrap.fill(prose(at, 60 if at % 2 else 900), 100), fill="black"
        )
    for at, image in enumerate([*images, images[-1].resize((300, 400))]):
        image.save(tmp_path / f"data/{at}.png")
    rows = [{"image": f"{at}.png", "text": "Read this."} for at in range(16)]
    assert Curated(tmp_path, rows, **NEAR).repeats == {16: 15}
