"""The labels of a batch with nothing to learn, such as a filler.

A mean over no tokens is NaN, which would reach the logs and any loss that is summed over steps or ranks. No
keyword can prevent that, since the training loop may pass `num_items_in_batch` itself. So these labels turn
the mean of a cross-entropy into its sum, which is 0, with gradients of 0.
"""

from typing import Any

import torch


class Unsupervised(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.cross_entropy and kwargs.get("reduction", "mean") == "mean":
            kwargs = kwargs | {"reduction": "sum"}
        result = super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        # Labels that were shifted, moved or flattened are still these. A loss or a count is not.
        if isinstance(result, cls) and not _is_labels(result):
            return _plain(result)
        return result


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor)


def _is_labels(tensor: torch.Tensor) -> bool:
    plain = _plain(tensor)
    return plain.dtype == torch.int64 and plain.ndim > 0


def with_finite_loss(labels: torch.Tensor) -> torch.Tensor:
    array = labels.numpy()
    is_supervised = array.size and (array.item(-1) >= 0 or array.max() >= 0)  # the last often settles it
    return labels if is_supervised else labels.as_subclass(Unsupervised)
