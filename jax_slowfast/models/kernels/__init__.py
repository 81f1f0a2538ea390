"""Attention kernels: for packed tokens on each backend, and for a padded batch."""
