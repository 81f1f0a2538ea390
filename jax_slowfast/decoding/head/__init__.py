"""The head: from features to tokens and their confidences."""
