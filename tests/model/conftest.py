import tarfile

import pytest
from filelock import FileLock


@pytest.fixture(scope="session")
def models(data, tmp_path_factory):
    """The tokenizers, templates and processor files of real models, a folder each. Unpacked once for all workers."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if base.name.startswith("popen-") else base
    with FileLock(shared / "models.lock"):
        if not (shared / "models").exists():
            with tarfile.open(data / "models.tar.xz") as archive:
                archive.extractall(shared, filter="data")
    return shared / "models"
