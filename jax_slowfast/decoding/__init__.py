"""The compiled loop: what a step recomputes, its forward pass, and what it commits."""
