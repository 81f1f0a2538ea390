"""A file of prompts in, and a resumable file of results out."""
