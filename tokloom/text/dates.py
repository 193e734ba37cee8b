"""The date that chat templates see. One that printed today's would give other bytes tomorrow."""

from contextlib import AbstractContextManager
from datetime import datetime
from typing import Any

TEMPLATE_DATE = datetime(2025, 1, 1)


class _Fixed(datetime):
    @classmethod
    def now(cls, tz: Any = None) -> Any:
        return TEMPLATE_DATE


def official_date() -> AbstractContextManager[Any]:
    """Shows transformers' own rendering that date too, for a comparison. It has no option for this."""
    from unittest.mock import patch

    return patch("transformers.utils.chat_template_utils.datetime", _Fixed)
