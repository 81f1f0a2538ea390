"""How likely a continuation is, given its prompt."""
