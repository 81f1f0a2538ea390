"""Caches: one store, and the rules that say which rows a pass recomputes."""
