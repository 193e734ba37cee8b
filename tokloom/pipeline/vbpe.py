"""The vbpe stage: learns visual merges on the training split's codes, and applies them to every image."""

from tokloom.core.errors import UserError
from tokloom.pipeline.run import Run


def vbpe(run: Run) -> str:
    settings, encoded = run.settings.vbpe, run.store("encode")
    with run.writer("vbpe") as writer:
        writer.meta = {"merges": 0, "inputs": {"encode": encoded.digest}}
        if not len(encoded) or not (settings.num_merges or settings.merges):
            return "vbpe: nothing to merge"
        raise UserError("visual merges are not available; set vbpe.num_merges to 0")
