"""The report stage: metrics, plots and one page to look at."""

from typing import Any

from tokloom.core.settings import Settings
from tokloom.dataset.examples import Examples
from tokloom.files import storage
from tokloom.pipeline.run import Run
from tokloom.report.metrics import metrics
from tokloom.report.page import report_files
from tokloom.report.statistics import statistics
from tokloom.store.publish import REPORT_FILES, publish, staging


def report(run: Run) -> str:
    dataset = Examples.open(run.out, data=run.data)
    with run.runner.progress.stage("report"):
        counted = statistics(dataset, run.runner)
        outputs = report_files(dataset, counted, run.settings)
    with staging(run.out) as folder:
        for name, content in outputs.items():
            storage.write_bytes(f"{folder}/{name}", content)
        publish(folder, run.out, "report", REPORT_FILES)
    losses = _losses(metrics(dataset, counted), run.settings)
    if unused := ", ".join(field.name for field in dataset.stores.sample.meta.unused_content()[:20]):
        losses.append(f"fields with content not used (source.fields, source.ignore): {unused}")
    return "\n  ".join(["report: report.html, metrics.json and plots/", *losses])


def _losses(figures: dict[str, Any], settings: Settings) -> list[str]:
    """A run's last lines: whatever was left out or cut, and the key that decides it."""
    records, dropped = figures["records"], figures["pack"]["dropped"]
    leaks = figures.get("leaks", {}).get("left_out", 0)
    losses = {
        f"not sampled (sample_size: {settings.sample_size})": records["not_sampled"],
        "rejected (sample.max_rejected; see sample/rejected.jsonl)": records["rejected"],
        "filtered (filter; see sample/filtered.jsonl)": records["filtered"],
        "left out as duplicates (sample.dedup; see sample/duplicates.jsonl)": records["duplicates"] - leaks,
        "left out as leaks (sample.allow_leaks; see sample/duplicates.jsonl)": leaks,
        f"truncated (text_max_len: {settings.text_max_len})": figures["text"]["truncated"],
        "dropped (see pack/dropped.jsonl for the reasons)": dropped,
    }
    return [f"{count:,} of {records['read']:,} records {what}" for what, count in losses.items() if count]
