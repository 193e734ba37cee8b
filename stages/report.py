"""Write the metrics, the plots and the page."""

from tokloom.core.terminal import say
from tokloom.pipeline.report import report
from tokloom.pipeline.run import Run

if __name__ == "__main__":
    with Run.from_params("params.yaml") as run:
        say(report(run))
