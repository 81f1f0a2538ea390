"""The forward pass: from a plan to the features that predict each position."""
