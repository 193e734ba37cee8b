"""A model's files, in a folder or on the hub, read without importing transformers."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from tokloom.core.errors import UserError
from tokloom.files import storage
from tokloom.files.hub import HubError, commit_of, model_file
from tokloom.media.image.families import qwen
from tokloom.media.image.families.family import Model
from tokloom.media.image.families.table import MODELS, PROCESSORS


class NoFamily(UserError):
    """No fast family serves the model."""


class Checkpoint(NamedTuple):
    given: str  # as the user wrote it
    source: str  # an absolute folder, or a name on the hub
    revision: str | None = None  # on the hub, the commit that all of its files come from
    key: str = "encode.model"  # the setting that names it

    @classmethod
    def of(cls, model: str, key: str = "encode.model") -> "Checkpoint":
        """`model` is a folder, a hub name or NAME@REVISION."""
        path = storage.absolute(model)
        if os.path.isdir(path):
            return cls(model, path, key=key)
        if os.path.exists(path) or model.startswith((".", "/", "~", "models/")):
            raise cls(model, path, key=key).error("is not a folder; give the model's folder, or its hub name")
        name, _, revision = model.partition("@")
        return cls(model, name, commit_of(name, revision or None), key)

    @property
    def local(self) -> bool:
        return os.path.isabs(self.source)

    @property
    def pinned(self) -> str:
        return "@".join(filter(None, [self.source, self.revision]))

    def error(self, message: str, kind: type[UserError] = UserError) -> UserError:
        return kind(f"{self.key}: {self.given} {message}")

    def identity(self) -> str:
        """Names the weights, wherever they lie: a folder's digest, or NAME@COMMIT."""
        if self.local:
            return storage.tree_digest(Path(self.source))
        return f"{self.source}@{self.revision}"

    def read(self, name: str) -> dict[str, Any]:
        """One of its JSON files; empty if it has none of that name."""
        path = self._find(name)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise self.error(f"has a {name} that is not JSON ({error}); download it again") from error
        if not isinstance(content, dict):
            raise self.error(f"has a {name} that is not a JSON object; download it again")
        return content

    def image_config(self) -> dict[str, Any]:
        """The image processor's settings, from either of the files in which transformers keeps them."""
        separate = self.read("preprocessor_config.json")
        # Saving over a folder can leave that file stale. The hub is not asked, as it may be out of reach.
        if separate and not self.local:
            return separate
        nested = self.read("processor_config.json").get("image_processor")
        return nested if isinstance(nested, dict) else separate

    def model(self) -> tuple[str, Model]:
        """The name of its family, and what that says about its `model_type`."""
        kind = str(self.read("config.json").get("model_type", ""))
        if kind in MODELS:
            return MODELS[kind]
        if self._named_processor() == qwen.PROCESSOR:
            return MODELS[qwen.BASE_MODEL]
        what = f"is of type {kind}" if kind else "has no config.json that names its model_type"
        raise self.error(f"{what}; tokloom's own code reads images for {', '.join(MODELS)}", NoFamily)

    def processor_name(self) -> str:
        """A key of PROCESSORS: the start of the name of the official image processor's class."""
        name = self._named_processor() or self.model()[1].processor
        if name not in PROCESSORS:
            known = ", ".join(PROCESSORS)
            raise self.error(f"has a {name} image processor; tokloom's own code follows {known}", NoFamily)
        return name

    def _named_processor(self) -> str:
        config = self.image_config()
        name = str(config.get("image_processor_type") or config.get("feature_extractor_type") or "")
        return name.partition("ImageProcessor")[0].removesuffix("FeatureExtractor").replace("2_5_", "2")

    def _find(self, name: str) -> Path | None:
        try:
            path = model_file(self.source, name, self.revision)
            if path is None and name == "config.json" and not self.local:
                raise HubError("not found")
        except HubError as error:
            raise self.error(
                f"is not a folder, and the hub did not give its {name} ({error}); check the name, "
                "your connection and, for a gated model, `hf auth login`"
            ) from error
        return path
