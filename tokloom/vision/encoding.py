"""How images were encoded: all that a reader of the image store needs, without the model or the hub."""

from msgspec import Struct

from tokloom.vision.families.qwen import Patches as Patches
from tokloom.vision.families.smolvlm import Tiles as Tiles
from tokloom.vision.families.table import FAMILIES, Geometry
from tokloom.vision.pixels import Colours
from tokloom.vision.processed import LAYOUT, Processed

CODEBOOK = "codebook.npy"  # its name in the store


class Encoding(Struct, frozen=True):
    encoder: str  # a key of ENCODERS
    layout: str  # the model family, which decides the markers around an image
    geometry: Geometry | Processed
    resample: int  # Pillow's number for the filter
    colours: Colours
    lazy: bool = False
    model: str | None = None  # one whose weights ran: NAME@COMMIT, or its folder's digest
    dtype: str | None = None  # in which they ran
    codebook: str | None = None  # the digest of a codebook of pixel blocks
    codebook_size: int = 0

    def __post_init__(self) -> None:
        if self.layout not in (*FAMILIES, LAYOUT):
            raise ValueError(f"this tokloom knows no model family {self.layout}")

    @property
    def processed(self) -> Processed | None:
        """Set if the model's own processor runs, and no fast family."""
        return self.geometry if isinstance(self.geometry, Processed) else None

    @property
    def family(self) -> Geometry:
        """A fast family's arithmetic."""
        assert not isinstance(self.geometry, Processed)
        return self.geometry
