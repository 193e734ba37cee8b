"""The file formats, by the name that `source.format` takes. Text that matches no other is `txt`."""

from tokloom.sources.formats.beir import BEIR
from tokloom.sources.formats.csv import CSV
from tokloom.sources.formats.json import JSON_LINES, JSON_OBJECT, JSON_VALUES
from tokloom.sources.formats.parquet import ARROW, PARQUET
from tokloom.sources.formats.text import TEXT
from tokloom.sources.formats.transcripts import TRANSCRIPTS
from tokloom.sources.formats.webdataset import IMAGE_FILES, WEBDATASET
from tokloom.sources.formats.xlsx import WORKBOOK

FORMATS = {
    "jsonl": JSON_LINES,
    "json": JSON_VALUES,
    "object": JSON_OBJECT,
    "csv": CSV,
    "xlsx": WORKBOOK,
    "txt": TEXT,
    "parquet": PARQUET,
    "arrow": ARROW,
    "webdataset": WEBDATASET,
    "images": IMAGE_FILES,
    "beir": BEIR,
    "librispeech": TRANSCRIPTS,
    "ljspeech": TRANSCRIPTS,
}
ALIASES = {
    "ndjson": "jsonl",
    "tsv": "csv",
    "text": "txt",
    "tar": "webdataset",
    "coco": "object",
    "karpathy": "object",
}
DATA_SUFFIXES = tuple(suffix for form in FORMATS.values() for suffix in form.suffixes)
