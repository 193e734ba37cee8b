"""Learn and apply visual merges."""

from tokloom.core.terminal import say
from tokloom.pipeline.run import Run
from tokloom.pipeline.vbpe import vbpe

if __name__ == "__main__":
    with Run.from_params("params.yaml") as run:
        say(vbpe(run))
