"""The ways of decoding: bidirectional, by block and by token. A recipe holds one of them."""
