"""From a row's columns to records. A layout knows nothing of bytes."""
