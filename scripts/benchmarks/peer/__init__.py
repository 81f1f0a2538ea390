"""The program that users run today: eager PyTorch at batch 1, with a Python loop.

It is the yardstick for speed, so it takes the savings that any careful PyTorch user would: fused
attention, caches written in place, no padding, and the head on the candidates alone.
"""
