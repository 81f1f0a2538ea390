"""The commands: their flags, messages and exit statuses."""
