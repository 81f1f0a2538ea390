"""OpenAI's formats: a request's fields in, and choices, chunks and events out."""
