"""A toy model that runs offline in seconds, and the problems that it solves."""
