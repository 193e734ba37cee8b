"""Figures, plots and one page about a finished data set."""
