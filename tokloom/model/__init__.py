"""From a model's name to a tokenizer and an image encoder that belong together, and proof that they do."""
