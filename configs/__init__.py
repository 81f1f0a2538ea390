"""The presets, as JSON files."""
