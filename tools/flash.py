"""FlashAttention's kernels in plain torch, so that transformers' own code around them runs on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
from transformers import modeling_flash_attention_utils as utils


def _attend(q: Any, k: Any, v: Any, **options: Any) -> Any:
    """Each is (B, L, heads, D)."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    is_causal, scale = options["is_causal"], options["softmax_scale"]
    attended = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=is_causal, scale=scale, enable_gqa=True
    )
    return attended.transpose(1, 2)


def _attend_in_sequences(q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, **options: Any) -> Any:
    """Each is (tokens, heads, D)."""
    if cu_seqlens_q[-1] != len(q) or not torch.equal(cu_seqlens_q, cu_seqlens_k):
        raise ValueError(f"cu_seqlens are for {cu_seqlens_q[-1]} tokens, and there are {len(q)}")
    spans = [slice(start, stop) for start, stop in pairwise(cu_seqlens_q.tolist())]
    return torch.cat([_attend(q[None, span], k[None, span], v[None, span], **options)[0] for span in spans])


@contextmanager
def flash_attention(model: Any) -> Iterator[None]:
    kernels = (_attend, _attend_in_sequences, None, utils._pad_input, utils._unpad_input)
    before = model.config._attn_implementation
    model.config._attn_implementation = "flash_attention_2"
    try:
        with (
            mock.patch.object(utils, "lazy_import_flash_attention", return_value=(kernels, (dict, dict))),
            mock.patch("transformers.integrations.flash_attention.get_target_dtype", return_value=None),
        ):
            yield
    finally:
        model.config._attn_implementation = before
