"""Audio: waveforms for a model's own feature extractor, or a codec's codes."""
