"""The host's side: requests in, slots kept full, results out."""
