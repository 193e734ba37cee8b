import tarfile
from datetime import datetime

import pytest
from filelock import FileLock


@pytest.fixture(scope="session")
def models(data, tmp_path_factory):
    """Real models' tokenizers, templates and processor files, unpacked once for all workers."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if base.name.startswith("popen-") else base
    with FileLock(shared / "models.lock"):
        if not (shared / "models").exists():
            with tarfile.open(data / "models.tar.xz") as archive:
                archive.extractall(shared, filter="data")
    return shared / "models"


@pytest.fixture(autouse=True)
def new_years_day(monkeypatch):
    """The date that the docs promise, for the official templates too."""

    class Fixed(datetime):
        @classmethod
        def now(cls):
            return cls(2025, 1, 1)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Fixed)
