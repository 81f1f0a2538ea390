"""How many tokens of a causal model's prompts one call computes, on a server."""

from typing import NamedTuple, Self

from jax_slowfast.models.hardware import Hardware

STEPS = 4
"""A chunk has the tokens of this many steps, and one that nobody waits for this many times more."""

DEAREST = 1.25
"""A chunk is halved once attention makes it cost this many times what the first one did."""


class Chunks(NamedTuple):
    tokens: int
    """Few enough that a stream hardly stalls, and enough to use the device well."""
    tile: int
    reach: int
    """About the position at which attention doubles a token's cost."""

    @classmethod
    def of(cls, hardware: Hardware, width: int, block_length: int) -> Self:
        tile = hardware.token_tiles[-1]
        return cls(STEPS * max(hardware.ridge or tile, block_length), tile, 3 * width)

    def budget(self, position: int, shortest: int, beside: int | None) -> int:
        """For prompts that have got as far as `position`, and lack at least `shortest` tokens.

        `beside` counts the other tokens of the pass, and is None if no other sequence is running.
        """
        if beside is None and shortest > self.tokens:
            return STEPS * self.tokens
        tokens, least = self.tokens, self.tokens // STEPS
        while tokens > least and tokens * (1 + position / self.reach) > DEAREST * self.tokens:
            tokens //= 2
        # One token too many would cost a further tile.
        return max(tokens - (beside or 0) % self.tile, least)
