"""Write dense tensors and other tools' layouts."""

from tokloom.core.terminal import say
from tokloom.pipeline.export import export
from tokloom.pipeline.run import Run

if __name__ == "__main__":
    with Run.from_params("params.yaml") as run:
        say(export(run))
