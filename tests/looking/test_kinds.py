"""Every kind of result can be searched, and every view of it opens."""

import re
from collections import Counter
from contextlib import ExitStack
from html import unescape
from itertools import islice

import pytest

import tokloom
from tests.clips import support as clips
from tests.looking.test_steps import saved
from tests.objectives.support import labelled, made, prompts
from tests.report.conftest import coded  # noqa: F401
from tests.runs import build, write_jsonl
from tests.stored.test_stored import RUNS, stored  # noqa: F401
from tests.training.support import chat

FLAN, BERT = "google/flan-t5-small", "google-bert/bert-base-uncased"
THOUGHTS = [chat("One?", "<think>Hm, okapi.</think>Yes.", "Two?", "<think>So.</think>No okapi.")]
KINDS = {
    "labelled": ("preference", labelled(4), {}),
    "prompts": ("prompt", prompts(4), {}),
    "positives": (
        "contrastive",
        [{"query": f"q{n}", "pos": [f"p{n}", f"okapi {n}"], "neg": [f"n{n}"]} for n in range(4)],
        {},
    ),
    "seq2seq": (
        "seq2seq",
        [{"source": f"okapi {n}", "target": "an okapi"} for n in range(4)],
        {"tokenise__tokenizer": FLAN},
    ),
    "classes": (
        "classify",
        [{"text": f"okapi {n}", "label": n % 2} for n in range(4)],
        {"tokenise__tokenizer": BERT},
    ),
}


@pytest.fixture
def crawl(tmp_path, as_json):
    """Searches a result, and follows some links of each kind from the first page on. Returns the hits."""
    from starlette.testclient import TestClient

    from tokloom.inspection.view.server import application
    from tokloom.inspection.view.site import Options, Site

    def crawled(out, text):
        loader = tokloom.loader(out, "all", batch_size=2)
        list(loader)
        state = saved(loader, tmp_path / "state.json")
        hits = as_json("find", out, text, "--state", state)
        assert hits and all(hit["steps"] for hit in hits)
        for hit in hits[:3]:
            assert hit["origin"] in [
                one["origin"] for one in as_json("show", out, "--step", hit["steps"][0], "--state", state)
            ]
            assert (
                as_json("show", out, "--example", "{file}[{index}]".format(**hit["origin"]))["origin"]
                == hit["origin"]
            )
        with ExitStack() as stack:
            client = TestClient(
                application(Site(str(out), Options(state, str(out)), stack), "t"), "http://localhost"
            )
            waiting, shapes = [f"/?q={text}&token=t", "/?token=t"], Counter()
            for url in islice(waiting, 60):
                response = client.get(url)
                assert response.status_code == 200, (url, response.text[-900:])
                for link in map(unescape, re.findall(r'(?:href|src)="(/[^"]*)"', response.text)):
                    shape = re.sub(r"=[^&]*", "", link)
                    if (
                        link not in waiting
                        and shapes[shape] < (1 if link.startswith("/?") else 3)
                        and "sort" not in link
                    ):
                        shapes[shape] += 1
                        waiting.append(link)
            assert {"/record", "/row", "/step", "/diff"} <= {url.partition("?")[0] for url in waiting}
        return hits

    return crawled


@pytest.mark.parametrize("kind", KINDS)
def test_each_objective(tmp_path, crawl, kind):
    objective, rows, keys = KINDS[kind]
    made(tmp_path, objective, rows, sample__val_share=0, **keys)
    hits = crawl(tmp_path / "out", {"labelled": "Yes", "prompts": "What"}.get(kind, "okapi"))
    wanted = {"labelled": [True], "seq2seq": [False, True]}.get(kind, [False])
    assert [hit["supervised"] for hit in hits] == wanted * 4


def test_a_conversation_of_several_examples(tmp_path, crawl, models):
    write_jsonl(tmp_path / "data/a.jsonl", THOUGHTS)
    build(
        tmp_path / "out",
        "chat",
        data=tmp_path / "data",
        model=models / "qwen3",
        pack__max_len=40,
        sample__val_share=0,
    )
    hits = crawl(tmp_path / "out", "okapi")
    assert [(hit["sequence"], hit["supervised"], len(hit["visits"])) for hit in hits] == [
        (0, True, 1),
        (1, True, 1),
    ]
    assert hits[0]["visits"][0]["row"] != hits[1]["visits"][0]["row"]


def test_codes_and_merges(coded, crawl):  # noqa: F811
    assert [hit["supervised"] for hit in crawl(coded, "sure")] == [False, True] * 4


def test_the_out_of_tokenise(corpora, crawl):
    for form in ("arrow", "bin"):
        crawl(corpora / form, "n3")


def test_transcripts(tmp_path, crawl):
    clips.write_audio(tmp_path / "data/a.wav")
    write_jsonl(tmp_path / "data/a.jsonl", [{"audio": "a.wav", "text": "An okapi."}])
    clips.run(tmp_path / "out", tmp_path / "data/a.jsonl", "openai/whisper-tiny", audio={"language": "en"})
    assert [hit["supervised"] for hit in crawl(tmp_path / "out", "okapi")] == [True]


@pytest.mark.parametrize("name", [*RUNS, "tokenised"])
def test_what_earlier_releases_stored(stored, crawl, name):  # noqa: F811
    crawl(stored / name, "noise")
