import numpy as np
import pytest
from PIL import Image


@pytest.fixture(autouse=True)
def own_folders(tmp_path, tmp_path_factory, monkeypatch):
    """The work cache lies in the working directory, and resolved tokenizers in the user's cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKLOOM_CACHE", str(tmp_path_factory.getbasetemp() / "vbpe-cache"))


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A folder of 40 images, 00.png on, each made of 4x4 squares in three greys."""
    folder = tmp_path_factory.mktemp("pictures")
    for at, squares in enumerate(np.random.default_rng(0).choice([0, 100, 200], (40, 4, 4))):
        Image.fromarray(np.kron(squares, np.ones((8, 8))).astype(np.uint8)).save(folder / f"{at:02d}.png")
    return folder
