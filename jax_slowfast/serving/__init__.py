"""The OpenAI API over the scheduler, and its chat page."""
