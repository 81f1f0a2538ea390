"""One transformer, and the families of checkpoints that configure it."""
