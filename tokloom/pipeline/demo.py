"""The demo data: scikit-image's photos and a few drawn clips, with model-written texts about them."""

import json
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

from tokloom.core.errors import UserError, missing_extra, plural
from tokloom.files import storage
from tokloom.store.publish import publish, staging

TEXTS = Path(__file__).parents[1] / "demo_texts"


def build_demo(folder: Path) -> str:
    """Make `folder` hold exactly the demo, and return a summary."""
    captions = (TEXTS / "captions.jsonl").read_bytes().splitlines()
    photos = _find_photos({json.loads(line)["image"] for line in captions})
    _install(
        {**photos, **{path.relative_to(TEXTS).as_posix(): path for path in TEXTS.rglob("*.*")}},
        folder.resolve(),
    )
    conversations = json.loads((TEXTS / "conversations.json").read_bytes())
    documents = (TEXTS / "corpus.jsonl").read_bytes().splitlines()
    return (
        f"demo: {plural(len(photos), 'photo')}, {plural(len(captions), 'caption')}, "
        f"{plural(len(conversations), 'conversation')}, {plural(len(documents), 'document')} and "
        f"{plural(len(os.listdir(TEXTS / 'clips')), 'clip')}"
    )


def _find_photos(names: set[str]) -> dict[str, Path]:
    # Importing skimage is slow, and its loaders download what they miss.
    spec = find_spec("skimage")
    if spec and spec.origin:
        photos = {name: Path(spec.origin).with_name("data") / Path(name).name for name in names}
        if all(path.is_file() for path in photos.values()):
            return photos
    raise missing_extra("scikit-image", "demo")


def _install(sources: dict[str, Path], folder: Path) -> None:
    # Runs share the demo in the user's cache, so one builds at a time and a whole copy is left alone.
    with storage.locked(folder.parent, wait=30):
        names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
        held = {name for name in names if "/." not in f"/{name}"}
        others = sorted(held - sources.keys())
        if others or folder.is_file():
            stranger = folder / others[0] if others else folder
            raise UserError(f"{stranger} is not part of the demo; move it elsewhere")
        if held == sources.keys() and all(
            (folder / name).read_bytes() == source.read_bytes() for name, source in sources.items()
        ):
            return
        with staging(folder) as staged:
            built = Path(staged)
            for name, source in sources.items():
                (built / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(source, built / name)
            publish(built, folder, "demo", sources if "CREDITS.md" in held else ())
