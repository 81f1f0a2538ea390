"""Benchmarks, on lm-evaluation-harness."""
