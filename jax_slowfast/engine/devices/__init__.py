"""A model on its devices and hosts: memory, replicas, kernels and compiled programs."""
