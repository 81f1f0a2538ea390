"""Measures speed: whole runs side by side, and single steps against the device's limits."""
