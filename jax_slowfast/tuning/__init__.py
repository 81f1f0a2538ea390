"""The search for the fastest settings within an accuracy budget."""
