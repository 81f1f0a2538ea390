"""What writes parts of the manual."""
