"""Tools that run from a clone. Those that the manual shows most are here, on top."""
