"""The validate stage: refuses what DVC could not track, and stamps each stage's local models."""

from pathlib import Path

from tokloom.core import files
from tokloom.core.errors import UserError
from tokloom.core.settings import Settings
from tokloom.core.store import to_json
from tokloom.pipeline.run import Run

MODELS = Path("models")
ALWAYS_PATHS = ("tokenise.chat_template", "encode.codebook", "vbpe.merges")


def validate(run: Run) -> str:
    """The settings were checked when they were read. A stamp changes only with its stage's local files."""
    if Path.cwd().is_relative_to(run.data) or run.data.is_relative_to(run.out):
        raise UserError(
            f"data: {run.settings.data} overlaps the pipeline's results; give the inputs their own folder"
        )
    for stage, names in _named_files(run.settings).items():
        paths = {key: _local(key, name) for key, name in names.items() if name}
        stamp = {key: files.tree_digest(path) for key, path in paths.items() if path}
        files.write_bytes(run.out / "validate" / f"{stage}.json", to_json(stamp))
    return "validate: the settings are sound"


def _named_files(settings: Settings) -> dict[str, dict[str, str | None]]:
    tokenise, encode = settings.tokenise, settings.encode
    return {
        "sample": {},
        "tokenise": {
            "tokenise.tokenizer": tokenise.tokenizer,
            "tokenise.chat_template": tokenise.chat_template,
        },
        "encode": {"encode.model": encode.model, "encode.codebook": encode.codebook},
        "vbpe": {"vbpe.merges": settings.vbpe.merges},
    }


def _local(key: str, name: str) -> Path | None:
    """The file or folder that a setting names, or None for a hub name or an installed module."""
    module, colon, _ = name.partition(":")
    path = Path(f"{module.replace('.', '/')}.py") if colon else Path(name)
    if not path.exists():
        if key in ALWAYS_PATHS or (not colon and files.is_local(name)):
            raise UserError(f"{key}: there is no {name}; put it under {MODELS}/ and give that path")
        return None
    if path.is_absolute() or ".." in path.parts or path.parts[:1] != MODELS.parts:
        raise UserError(
            f"{key}: DVC could not track {name}, so a change to it would go unseen; copy it to "
            f"{MODELS / path.name} and give that path"
        )
    return path
