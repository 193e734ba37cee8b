"""The report stage: figures, plots and one page to look at."""

from typing import Any

from tokloom.core.settings import Settings
from tokloom.dataset.examples import Dataset
from tokloom.files import storage
from tokloom.pipeline.run import Run
from tokloom.report.metrics import metrics
from tokloom.report.padding import compare, pictures
from tokloom.report.page import page
from tokloom.report.plots import plots
from tokloom.store.manifest import to_json
from tokloom.store.publish import REPORT_FILES, publish, staging


def report(run: Run) -> str:
    dataset, sampled = Dataset(run.out, data=run.data), run.store("sample")
    figures, tables, comparison = metrics(dataset, sampled), plots(dataset), compare(dataset)
    outputs = {
        "metrics.json": to_json(figures),
        "report.html": page(dataset, sampled, run.settings, tables, comparison),
    }
    outputs |= {f"plots/{name}.csv": plot.csv() for name, plot in tables.items()}
    for name, picture in pictures(comparison, dataset.settings.max_len).items():
        outputs[f"plots/padding/{name}.png"] = picture
    with staging(run.out) as folder:
        for name, content in outputs.items():
            storage.write_bytes(folder / name, content)
        publish(folder, run.out, "report", REPORT_FILES)
    return "\n  ".join(["report: report.html, metrics.json and plots/", *_losses(figures, run.settings)])


def _losses(figures: dict[str, Any], settings: Settings) -> list[str]:
    """A run's last lines: whatever was left out or cut, and the key that decides it."""
    records = figures["records"]
    losses = {
        f"not sampled (sample_size: {settings.sample_size})": records["not_sampled"],
        "rejected (sample.max_rejected; see sample/rejected.jsonl)": records["rejected"],
        "left out as duplicates (sample.dedup)": records["duplicates"],
        f"truncated (text_max_len: {settings.text_max_len})": figures["text"]["truncated"],
        "dropped (pack.max_len, pack.max_images, pack.overflow; see pack/dropped.jsonl)": figures["pack"][
            "dropped"
        ],
    }
    return [f"{count:,} of {records['read']:,} records {what}" for what, count in losses.items() if count]
