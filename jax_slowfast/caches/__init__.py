"""Cache rules: which positions a step recomputes."""
