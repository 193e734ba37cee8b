"""Tells from a model's configuration whether it has layers that carry state along a row.

No mask and no restart of the positions stops those, so packed examples would leak into each other.
"""

import re
from collections.abc import Mapping
from typing import Any

# Found in a layer's type, in the name of a setting that is on, or in the model's type.
_SIGNS = {
    "linear attention": r"linear_att|linear_conv|linear_key_head|lightning|deltanet|rwkv|xlstm",
    "state-space layers": r"mamba|^ssm_|recurrent|lru_width",
    "convolutions": r"^conv$|conv_l_cache|conv_kernel|^lfm2",
}


def leaking_layers(config: Mapping[str, Any]) -> str | None:
    """`config` is a config.json. A vision tower's layers see each image alone, so they do not count."""
    for key in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(config.get(key), dict):
            return leaking_layers(config[key])
    listed = config.get("layer_types") or config.get("layers_block_type")
    names = [config.get("model_type", ""), *(listed or (key for key, value in config.items() if value))]
    # Some hybrids call every layer that.
    if "hybrid" in names:
        return "state-space layers"
    signs = (kind for kind, sign in _SIGNS.items() for name in names if re.search(sign, str(name).lower()))
    return next(signs, None)
