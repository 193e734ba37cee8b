"""Video: the frames that a model's own processor chooses, at the size that it gives them."""
