"""Plan which examples share a row."""

from tokloom.core.terminal import say
from tokloom.pipeline.pack import pack
from tokloom.pipeline.run import Run

if __name__ == "__main__":
    with Run.from_params("params.yaml") as run:
        say(pack(run))
