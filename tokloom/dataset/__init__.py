"""The stores, joined into examples, rows and batches."""
