"""`tokloom view`, driven in a browser."""

import http.client
import io
import json
import re
import shutil
import signal
import subprocess
import sys
import wave
from contextlib import ExitStack, contextmanager
from itertools import islice
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

import tokloom
from tests.clips import support as clips
from tests.looking.conftest import QUESTION
from tests.report.conftest import HOSTILE
from tests.runs import GPT2, build, cli, read_jsonl, tree, write_jsonl
from tests.training.support import built, chat
from tokloom.core.errors import printable

pytest.importorskip("starlette")


@contextmanager
def served(folder, *words):
    command = [sys.executable, "-m", "tokloom", "view", folder, "--port", 0, *words]
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stdout.readline().strip()
            assert url, server.stderr.read()
            assert {one.laddr.ip for one in psutil.Process(server.pid).net_connections()} == {"127.0.0.1"}
            yield url
        finally:
            server.send_signal(signal.SIGINT)
        assert (server.stderr.read(), server.wait()) == ("", 0)


@pytest.fixture
def visit(browser):
    """Opens a page. At the end, it has had no error and has asked for nothing from elsewhere."""
    events = []
    with ExitStack() as stack:

        def opened(url, width=1280, scheme="light"):
            context = stack.enter_context(
                browser.new_context(viewport={"width": width, "height": 900}, color_scheme=scheme)
            )
            page, own = context.new_page(), ("data:", "blob:", url.partition("/?")[0])
            page.set_default_timeout(20_000)
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda what: events.append(str(what)))
            page.on("request", lambda request: request.url.startswith(own) or events.append(request.url))
            page.goto(url)
            return page

        yield opened
    assert events == []


@pytest.fixture(scope="module")
def run(curated, tmp_path_factory):
    """The corpus with a loader's state and an earlier result: its URL, and the batches of two ranks."""
    root = tmp_path_factory.mktemp("run")
    loaders = [tokloom.loader(curated, batch_size=2, rank=rank, world_size=2) for rank in range(2)]
    batches = [list(islice(loader, 5)) for loader in loaders]
    (root / "state.json").write_text(json.dumps(loaders[0].state_dict()))
    rows = [json.loads(line) for line in (curated.parent / "data/texts.jsonl").read_text().splitlines()[:120]]
    rows[3]["text"] += " and an older end"
    write_jsonl(root / "data/texts.jsonl", rows)
    build(root / "before", "corpus", data=root / "data", tokenise__tokenizer=GPT2, sample__val_share=0)
    before = tree(curated.parent)
    with served(curated, "--state", root / "state.json", "--diff", root / "before") as url:
        yield url, batches
    assert tree(curated.parent) == before


def names(page):
    return page.locator(".list td.name").all_text_contents()


def follow(page, action, *arguments):
    with page.expect_navigation():
        action(*arguments)


def search(page, text):
    page.keyboard.press("/")
    page.keyboard.insert_text(text)
    follow(page, page.keyboard.press, "Enter")


def test_the_list_pages_sorts_and_narrows(run, curated, visit):
    page, lengths = visit(run[0]), {str(one.origin): len(one.input_ids) for one in tokloom.load(curated)}
    assert page.text_content("#count").strip() == "126 records"
    assert names(page) == [f"texts.jsonl:{line}" for line in range(1, 51)]
    follow(page, page.keyboard.press, "n")
    assert names(page)[0] == "texts.jsonl:51" and names(visit(page.url)) == names(page)
    follow(page, page.click, "th a:text-is('tokens')")
    assert [lengths[name] for name in names(page)] == sorted(lengths.values())[::-1][:50]

    bar = page.locator("#tokens a").nth(5)
    count, low, high = map(int, re.findall(r"\d+", bar.get_attribute("aria-label")))
    follow(page, bar.locator(".bar").click)
    assert set(names(page)) == {name for name, length in lengths.items() if low <= length <= high}
    assert len(names(page)) == count

    follow(page, page.click, "text=Show all")
    page.select_option("[name=fate]", "duplicate: exact duplicate")
    follow(page, page.click, "button")
    assert names(page) == ["texts.jsonl:121"]
    follow(page, page.click, ".name a:has(bdi)")
    assert page.text_content("#text") == page.text_content("#matched") and "n7 " in page.text_content("#text")


def test_a_search_leads_to_its_tokens_and_to_their_row(run, visit):
    page = visit(run[0])
    search(page, "NEEDLE in the straße")
    assert names(page) == ["texts.jsonl:125"] and page.text_content("mark") == "Needle in the Straße"
    page.keyboard.press("j")
    follow(page, page.keyboard.press, "Enter")
    assert "".join(page.locator(".hit").all_text_contents()) == " Needle in the Straße"
    follow(page, page.click, "text=Earlier tokens")
    assert page.locator(".tokens span").count() == 2000
    follow(page, page.locator(".row h3 a").first.click)
    assert "texts.jsonl:125" in names(page) and "128 tokens" in page.text_content("#tokens small")

    page.goto(run[0])
    search(page, "zebra")
    follow(page, page.click, "text=Search the records that were left out")
    assert names(page) == ["texts.jsonl:122", "texts.jsonl:123", "texts.jsonl:126"]
    search(page, "texts.jsonl:123")
    follow(page, page.click, "td.name a")
    assert QUESTION in page.text_content("#matched") and "decontaminate" in page.text_content("#reason")


def test_a_step_lists_each_ranks_records_which_lead_back(run, visit):
    page = visit(run[0])
    follow(page, page.click, "nav >> text=Steps")
    search(page, "3")
    assert names(page) == [str(origin) for rank in run[1] for row in rank[3].origins for origin in row]
    follow(page, page.locator("td.name a").last.click)
    assert "step 3, rank" in page.text_content("#steps")


def test_two_results_stand_side_by_side(run, visit):
    page = visit(run[0])
    follow(page, page.click, "nav >> text=Diff")
    assert "2 added, 0 removed, 1 changed" in page.text_content("#counts")
    follow(page, page.click, "td.name a")
    assert page.text_content("#a .tokens") == page.text_content("#b .tokens").replace(
        "<|", " and an older end<|"
    )
    assert page.locator("#a").bounding_box()["y"] == page.locator("#b").bounding_box()["y"]


def test_marks_by_keyboard_become_a_list_for_exclude(run, curated, visit, tmp_path):
    page = visit(run[0])
    for key in "jmjjmjmm":
        page.keyboard.press(key)
    follow(page, page.keyboard.press, "Enter")
    follow(page, page.keyboard.press, "n")
    page.keyboard.press("m")
    follow(page, page.click, "nav >> text=Marks")
    assert names(page) == ["texts.jsonl:1", "texts.jsonl:3", "texts.jsonl:5"]
    with page.expect_download() as download:
        page.click("#download")
    shutil.copy(download.value.path(), marks := tmp_path / "marks.jsonl")
    keys = {"source": "texts.jsonl", "sample__max_rejected": 1, "filter__exclude": [str(marks)]}
    build(tmp_path / "out", "corpus", data=curated.parent / "data", **keys)
    assert [line["line"] for line in read_jsonl(tmp_path / "out/sample/filtered.jsonl")] == [1, 3, 5]


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "dark")])
def test_every_view_fits_and_users_text_stays_text(run, visit, width, scheme):
    page = visit(run[0], width, scheme)
    search(page, "<script>console")
    assert page.input_value("#search") == "<script>console"
    urls = [page.url]
    follow(page, page.click, "td.name a")
    assert printable(HOSTILE) in page.text_content(".tokens")
    urls += [
        page.url,
        *(run[0].replace("/?", f"/{view}?") for view in ("row", "step", "diff", "change", "marks")),
    ]
    for url in [run[0], *urls]:
        page.goto(url)
        assert page.locator("script").count() == 1 and page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == width, url
        red = int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
        assert (red < 64) == (scheme == "dark")


def fetch(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request(method, path.replace("TOKEN", urlsplit(url).query), headers=headers)
    response = connection.getresponse()
    return response.status, response.read()


def test_it_only_reads_and_only_for_its_own_url(run):
    url = run[0]
    assert fetch(url, "/?TOKEN")[0] == fetch(url, "/?TOKEN", Host="localhost:9")[0] == 200
    for path in ("/", "/?token=", "/?token=%C3%A9", "/sound?entry=0", "/record?TOKENx"):
        assert fetch(url, path)[0] == 403
    for host in ("example.com", "127.0.0.1.example.com", ""):
        assert fetch(url, "/?TOKEN", Host=host)[0] == 400
    assert fetch(url, "/?TOKEN", "POST")[0] == 405
    for path in ("/config.json", "/../data/quiz.jsonl", "/%2e%2e/data/quiz.jsonl", "/base", "/view.js"):
        assert fetch(url, f"{path}?TOKEN")[0] == 404
    for path in (
        "/record?source=texts.jsonl&file=../data/quiz.jsonl&",
        "/record?source=texts.jsonl&file=texts.jsonl&sequence=1&",
        "/?min_tokens=-1&", "/?sort=__class__&", "/?q=(&regex=1&", "/?source=%3Cb%3E&", "/row?row=99999&",
        "/row?split=val&", "/step?step=99999&", "/sound?entry=0&", "/change?kind=moved&", "/?page=%D9%A3&",
    ):  # fmt: skip
        status, body = fetch(url, f"{path}TOKEN")
        assert status == 400 and b"This cannot be shown" in body and b"<b>" not in body, path


def test_a_port_that_is_taken_is_named(run, curated):
    assert "give another" in cli("view", curated, "--port", urlsplit(run[0]).port, status=2).stderr


def test_sources_splits_and_the_reasons_of_every_stage(mixed, visit):
    examples = tokloom.load(mixed, "all")
    with served(mixed) as url:
        page = visit(url)
        page.select_option("[name=source]", "captions.jsonl")
        page.select_option("[name=split]", "val")
        follow(page, page.click, "button")
        held = {
            str(one.origin) for one in examples if (one.origin.source, one.split) == ("captions.jsonl", "val")
        }
        assert held and held <= set(names(page))
        for line in read_jsonl(mixed / "pack/dropped.jsonl")[:1] + read_jsonl(
            mixed / "sample/rejected.jsonl"
        ):
            page.goto(url)
            search(page, f"{line['file']}:{line['line']}")
            follow(page, page.click, "td.name a")
            assert line["reason"] in page.text_content("#reason") and page.text_content("#text")


def test_a_conversations_tokens_turns_and_picture(tmp_path, visit):
    rows = [
        chat("<image>What is it?", "Noise.", "Sure?", "Quite <b>sure</b>.", images=["0.png"]),
        chat("Hi", "Hello"),
    ]
    examples = built(tmp_path, rows, image_max_len=64, sample__val_share=0)
    with served(tmp_path / "out") as url:
        page = visit(url)
        follow(page, page.locator("td.name a").first.click)
        assert "".join(page.locator(".tokens .supervised").all_text_contents()) == examples.decode(
            examples[0].labels
        )
        assert page.locator("#turns .prose").all_text_contents() == [
            "<image>What is it?",
            "Noise.",
            "Sure?",
            "Quite <b>sure</b>.",
        ]
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [
            examples[0].images[0].picture().shape[1]
        ]
        assert sorted(names(page)) == ["rows.jsonl:1", "rows.jsonl:2"]


def test_a_pairs_sides_stand_together(preferences, visit):
    with served(preferences) as url:
        page = visit(url)
        search(page, "idea!!!!!!!!!!!")
        follow(page, page.click, "td.name a")
        chosen, rejected = page.locator(".sides > div").all()
        assert (
            "It is 12." in chosen.text_content()
            and rejected.locator(".hit").count()
            and not chosen.locator(".hit").count()
        )
        assert chosen.bounding_box()["y"] == rejected.bounding_box()["y"]
        assert page.locator("#turns th").all_text_contents() == [
            "user",
            "assistantchosen",
            "assistantrejected",
        ]


def test_a_videos_frames_and_sound_are_those_that_the_model_gets(tmp_path, visit, models):
    clips.write_video(tmp_path / "data/a.mp4", sound=True)
    write_jsonl(tmp_path / "data/rows.jsonl", [clips.chat("<video>What?", videos=["a.mp4"])])
    clips.run(tmp_path / "out", tmp_path / "data/rows.jsonl", models / "qwen2_5_omni", video={"sound": True})
    (video,) = tokloom.load(tmp_path / "out", "all")[0].videos
    with served(tmp_path / "out") as url:
        page = visit(url)
        follow(page, page.click, "td.name a")
        assert page.locator(".frames figcaption").all_text_contents() == [
            f"{second:.2f} s" for second in video.times
        ]
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        page.locator("audio").evaluate("audio => audio.play()")
        with wave.open(io.BytesIO(fetch(url, page.get_attribute("audio", "src"))[1])) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
        np.testing.assert_allclose(samples, video.waveform(), atol=2**-14)
