"""Compiles for GPUs and TPUs that are not here, and reads memory and costs off the programs."""
