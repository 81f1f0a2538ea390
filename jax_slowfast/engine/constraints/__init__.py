"""Regexes and JSON Schemas on the host. `decoding/grammar.py` is the loop's part."""
