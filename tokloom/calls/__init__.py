"""`tokloom.run` and `tokloom.preview`: the pipeline on the data and the functions of a Python session."""
