"""Modalities and their encoders."""
