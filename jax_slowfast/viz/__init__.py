"""The sampler at work: live in a terminal, and as a page."""
