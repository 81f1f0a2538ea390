"""Between text and tokens: chat templates, stop strings, holes and grammars."""
