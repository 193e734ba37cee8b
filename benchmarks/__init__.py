"""Speed and memory, measured beside the tools that tokloom replaces."""
