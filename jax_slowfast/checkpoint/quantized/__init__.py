"""Where narrow weights come from: float ones rounded here, or a published checkpoint's own."""
