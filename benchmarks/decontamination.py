"""How many planted copies of a benchmark's questions are found, and how many other records are dropped.

The questions are sentences of the corpus. All records and all items share an instruction.
"""

import json
import random
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from isal import igzip

from benchmarks.measure import ROOT, data_folder, measure, print_table, verdict

INSTRUCTION = "Read the question below with care, think step by step, and put your final answer in a box."
ITEMS, OTHERS = 500, 10_000  # of each language
# Words for made-up questions, since the corpus has neither language.
THAI = """
    ฉัน เขา เรา บ้าน แม่น้ำ ภูเขา ตลาด โรงเรียน รถไฟ เรือ แมว สุนัข ข้าว น้ำ หนังสือ เพื่อน ครู ไป
    มา กิน ซื้อ ขาย เห็น ชอบ อ่าน เดิน ใหญ่ เล็ก ใหม่ เก่า วันนี้ เมื่อวาน ที่ ใน กับ และ ของ
"""
JAPANESE = """
    わたしは かれが いえで かわの やまに 市場へ 学校で 電車を ふねが ねこと いぬの
    ごはんを みずを 本を ともだちと 先生が いって きて たべて かって うって みて よんで
    あるいて おおきな ちいさな あたらしい ふるい きょう きのう そして まだ
"""


def sentences(draw: random.Random) -> tuple[list[str], list[str]]:
    """Distinct ones of 6 to 40 words, one from each document, and some pages that give none."""
    files = sorted(data_folder().glob("text/corpus/*"))
    pages = [
        json.loads(line)["text"]
        for file in files
        for line in igzip.decompress(file.read_bytes()).splitlines()
    ]
    draw.shuffle(pages)
    found = (re.findall(r"(?<=\. )[A-Z][a-z]*(?:,? [a-z0-9]+){5,39}(?=\. )", page) for page in pages[ITEMS:])
    return list(dict.fromkeys(f"{draw.choice(some)}?" for some in found if some)), pages[:ITEMS]


def main() -> None:
    draw = random.Random(0)
    english, pages = sentences(draw)

    def made_up(words: str, joint: str) -> list[str]:
        chosen = (draw.choices(words.split(), k=draw.randint(6, 30)) for _ in range(ITEMS + OTHERS))
        return ["".join(some) + joint for some in chosen]

    def asked(question: str) -> dict[str, str]:
        return {"question": f"{INSTRUCTION}\n{question}", "answer": draw.choice(["yes", "no", "Paris"])}

    def in_page(question: str) -> dict[str, str]:
        page = draw.choice(pages)
        return {"text": f"{page[: len(page) // 2]} {question} {page[len(page) // 2 :]}"}

    thai, japanese = made_up(THAI, "ไหม"), made_up(JAPANESE, "か。")
    plantings: dict[str, tuple[list[str], Callable[[str], dict[str, str]]]] = {
        "as they are": (english[:ITEMS], asked),
        "in another letter case": (english[:ITEMS], lambda question: asked(question.upper())),
        "inside a longer page": (english[:ITEMS], in_page),
        "in Thai": (thai[:ITEMS], asked),
        "in Japanese": (japanese[:ITEMS], asked),
        "others": ([one for own in (english, thai, japanese) for one in own[ITEMS : ITEMS + OTHERS]], asked),
    }
    rows = [
        (name, plant(question)) for name, (questions, plant) in plantings.items() for question in questions
    ]
    items = [asked(question) for own in (english, thai, japanese) for question in own[:ITEMS]]
    settings = {"data": "data", "source": "train.jsonl", "filter": {"decontaminate": ["bench.jsonl"]}}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data").mkdir()
        for name, lines in (("train", [row for _, row in rows]), ("bench", items)):
            Path(folder, f"data/{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
        Path(folder, "params.yaml").write_text(json.dumps(settings))
        measure([sys.executable, ROOT / "stages/sample.py"], Path(folder))
        filtered = Path(folder, "intermediate/sample/filtered.jsonl").read_text().splitlines()
    dropped, table = Counter(rows[json.loads(line)["index"]][0] for line in filtered), []
    for name, (questions, _) in plantings.items():
        share = dropped[name] / len(questions)
        target = (
            verdict("at most 0.1%", share <= 0.001) if name == "others" else verdict("99%", share >= 0.99)
        )
        table.append([name, f"{len(questions):,}", f"{dropped[name]:,}", f"{share:.2%}", target])
    print_table("Decontamination", ["Records", "Count", "Dropped", "Share", "Target"], table)


if __name__ == "__main__":
    main()
