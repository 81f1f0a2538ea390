"""Settings, the registry of samplers and cache rules, and presets."""
