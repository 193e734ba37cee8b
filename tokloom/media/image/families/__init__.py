"""One module for each model family, with all that is particular to it. `table.py` lists them."""
