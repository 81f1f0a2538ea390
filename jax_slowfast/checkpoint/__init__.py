"""Finding, checking, reading and writing checkpoints."""
