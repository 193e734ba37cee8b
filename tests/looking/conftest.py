import json

import pytest

from tests.model.conftest import models  # noqa: F401
from tests.objectives.support import made, pairs
from tests.report.conftest import HOSTILE, browser, corpora, mixed, run_command, sentence  # noqa: F401
from tests.runs import GPT2, build, write_jsonl

QUESTION = "Which planet has the most moons that were found by the end of the last year of all"


@pytest.fixture
def as_json(run_command):  # noqa: F811
    return lambda *words: json.loads(run_command(*words, "--json"))


@pytest.fixture(scope="session")
def curated(tmp_path_factory):
    """A corpus with a record for each fate. Document N is on line N + 1, up to 119."""
    root = tmp_path_factory.mktemp("curated")
    rows = [{"text": sentence(n, 4 + 7 * n % 50)} for n in range(120)]
    rows += [rows[7], {"text": "Tiny Zebra"}, {"text": f"Quiz. {QUESTION}? Zebra."}, {"text": HOSTILE}]
    rows += [{"text": f"{sentence(999, 3000)} Needle in the Straße {sentence(998, 40)}"}]
    path = write_jsonl(root / "data/texts.jsonl", rows)
    path.write_text(path.read_text() + '{"text": "a broken zebra\n')
    write_jsonl(root / "data/quiz.jsonl", [{"question": QUESTION}])
    build(
        root / "out",
        "corpus",
        data=root / "data",
        source="texts.jsonl",
        tokenise__tokenizer=GPT2,
        sample={"dedup": True, "val_share": 0, "max_rejected": 1},
        filter={"min_chars": 12, "decontaminate": ["quiz.jsonl"]},
        pack__max_len=128,
    )
    return root / "out"


@pytest.fixture(scope="session")
def preferences(tmp_path_factory):
    made(root := tmp_path_factory.mktemp("preferences"), "preference", pairs(12), sample__val_share=0)
    return root / "out"
