"""`tokloom.check_packing`: whether a model gives packed examples the logits that they have alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tokloom.core.errors import UserError, plural, require
from tokloom.dataset.batches import Batch, Collator, embed
from tokloom.dataset.rows import Row, Rows, WholeRecords

if TYPE_CHECKING:
    from tokloom.dataset.loader import Loader

SEARCHED = 1000  # rows, for some that hold several examples


@dataclass(frozen=True)
class PackingCheck:
    """True if it passed."""

    difference: float  # the largest, between a logit in the batch and that of the example alone
    tolerance: float  # what rounding explains
    examples: int
    rows: int

    @property
    def passed(self) -> bool:
        return self.difference <= self.tolerance

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        figures = (
            f"the logits of {plural(self.examples, 'example')} in {plural(self.rows, 'row')} differ from "
            f"their own by up to {self.difference:.2g}, and rounding explains {self.tolerance:.2g}"
        )
        if self.passed:
            return f"passed: {figures}"
        fix = 'try the loader\'s isolation="mask", and if that fails too, set pack.strategy: pad'
        return f"failed, so examples leak into each other or have wrong positions: {figures}; {fix}"


def check_packing(model: Any, loader: "Loader", *, batches: int = 1) -> PackingCheck:
    """Run so many of the loader's batches through the model, then each of their examples alone, and compare.

    It costs about two forward passes for each batch, without gradients, and leaves the loader's position and
    the model's mode as they were. In float32 it finds leaks 500 times smaller than in bfloat16.
    """
    torch = require("torch", "torch")
    if isinstance(getattr(loader, "rows", None), WholeRecords):
        raise UserError(
            "check_packing: this objective gives each sequence a row of its own, so none can leak"
        )
    if not isinstance(collator := getattr(loader, "collate_fn", None), Collator) or batches < 1:
        raise UserError("check_packing: give the model, then what tokloom.loader returned")
    rows, size = Rows(loader.rows.dataset), loader.schedule.batch_size
    packed_first = sorted(range(min(len(rows), SEARCHED)), key=lambda row: len(rows.pieces(row)) < 2)
    chosen = packed_first[: batches * size]
    together = replace(collator, width=None)
    apart = replace(together, packed=False, isolation="none")
    difference, largest, examples, modes = 0.0, 0.0, 0, {part: part.training for part in model.modules()}

    def logits_of(batch: Batch) -> Any:
        batch = Batch((name, value) for name, value in batch.to(model.device).items() if name != "labels")
        if "image_features" in batch:
            batch = embed(model, batch, collator.image_token)
        return model(**batch).logits

    try:
        model.eval()
        with torch.no_grad():
            for start in range(0, len(chosen), size):
                group = [rows[row] for row in chosen[start : start + size]]
                logits = logits_of(together(group))
                for example, place in _examples(group, together, logits.shape[1]):
                    alone = apart([example])
                    if "image_features" not in alone:
                        alone.pop("position_ids", None)  # so that the model makes its own
                    wanted = logits_of(alone)[0].float()
                    gaps = (logits[place].float() - wanted).abs().nan_to_num(torch.inf)
                    difference = max(difference, float(gaps.max()))
                    largest = max(largest, float(wanted.abs().max()))
                    examples += 1
    finally:
        for part, mode in modes.items():
            part.training = mode
    # What rounding alone can do, as a share of the largest logit.
    share = {torch.bfloat16: 5e-2, torch.float16: 1e-2}.get(model.dtype, 1e-4)
    return PackingCheck(difference, share * largest, examples, len(chosen))


def _examples(group: list[Row], collator: Collator, width: int) -> Iterator[tuple[Row, tuple[int, slice]]]:
    """Each example as a row of its own, and where it is in the batch."""
    is_flat, start = collator.joins(group), 0
    for number, row in enumerate(group):
        if not is_flat:
            start = width - len(row.input_ids) if collator.padding_side == "left" else 0
        for example in row.apart():
            yield example, (0 if is_flat else number, slice(start, start + len(example.input_ids)))
            start += len(example.input_ids)
