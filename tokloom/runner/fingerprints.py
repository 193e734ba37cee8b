"""Which code and libraries can change a stage's result.

A stage's digest covers whole packages. DVC sees it in the stamp that `validate` writes, and the work cache in
each shard's key, so an edit redoes the same work in both.
"""

import hashlib
from functools import cache
from pathlib import Path

from tokloom import __version__
from tokloom.files import storage

PACKAGE = Path(__file__).resolve().parents[1]
PIN = "tokloom.version"  # in a user's project, where it stands for the package
_EVERY_STAGE = "core files store runner pipeline"
_MODEL = "tokenizer chat media objectives model"
_PACK = f"{_MODEL} sources curation vbpe packing dataset"
STAGE_PACKAGES = {
    "demo": "demo_texts",
    "sample": "media objectives sources curation",
    "tokenise": _MODEL,
    "encode": "media model",
    "vbpe": "media vbpe",
    "pack": _PACK,
    "export": f"{_PACK} export",
    "report": f"{_PACK} report __init__.py",  # the page shows the version
}


@cache
def code_digest(*packages: str) -> str:
    digests = (storage.tree_digest(PACKAGE / name) for name in packages)
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


def stage_digest(stage: str) -> str:
    return code_digest(*_EVERY_STAGE.split(), *STAGE_PACKAGES[stage].split())


@cache
def version(library: str) -> str:
    """An installed library's version, without importing it or naming its build (`+cpu`)."""
    from importlib import metadata  # which is slow to import, and most stages do without

    try:
        return metadata.version(library).partition("+")[0]
    except metadata.PackageNotFoundError:
        return "not installed"


def versions(*libraries: str) -> dict[str, str]:
    return {name: version(name) for name in libraries}


@cache
def installed_pin() -> str:
    """The version with a digest of the package's files: two installs from Git can share a version."""
    return f"{__version__}+{storage.tree_digest(PACKAGE)[:12]}"
