import pytest

from tests import tiny_models


@pytest.fixture(scope="session")
def photos(data):
    return sorted((data / "flickr8k/Images").glob("*.jpg"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, request):
    """`tiny("clip")` is the folder of that tiny model, built once."""
    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (root / name).exists():
            needs = [request.getfixturevalue("data")] if name == "qwen2_5_vl" else []
            getattr(tiny_models, name)(root / name, *needs)
        return str(root / name)

    return folder
