"""One prompt's canvas, filling in live."""

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from jax_slowfast.checkpoint.tokenizer import Tokenizer
from jax_slowfast.engine.request import Frame
from jax_slowfast.io.terminal import printable

SLOW, FAST = "cyan", "bold yellow underline"
"""They differ without colour too."""
MASK, END = "░", "·"


class LiveCanvas:
    """Draws on standard error, and at the end leaves the answer alone on standard output."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._live = Live(console=Console(stderr=True), transient=True, auto_refresh=False)
        self._styles: dict[int, str] = {}
        self._latest: Frame | None = None

    def show(self, frame: Frame) -> None:
        self._styles |= dict.fromkeys(frame.committed, FAST if frame.fast else SLOW)
        self._styles = {k: v for k, v in self._styles.items() if frame.token_ids[k] is not None}
        self._latest, canvas = frame, Text(overflow="fold")
        for position, piece in enumerate(self._tokenizer.pieces(frame.token_ids)):
            if piece is None or frame.token_ids[position] in self._tokenizer.end_ids:
                canvas.append(MASK if piece is None else END, "dim")
            else:
                canvas.append(printable(piece), self._styles.get(position))
        self._live.start()
        self._live.update(Group(self._legend(frame), canvas), refresh=True)

    def print_answer(self, text: str) -> None:
        assert self._latest is not None
        self.close()
        answer, start = Text(), 0
        for position, piece in enumerate(self._tokenizer.pieces(self._latest.token_ids)):
            end = start + len(piece or "")
            answer.append(printable(text[start:end]), self._styles.get(position))
            start = end
        answer.append(printable(text[start:]))
        Console(soft_wrap=True).print(answer)
        self._live.console.print(self._legend(self._latest))

    def close(self) -> None:
        self._live.stop()

    def _legend(self, frame: Frame) -> Text:
        fast = sum(style == FAST for style in self._styles.values())
        legend = Text.assemble((f"step {frame.step + 1}: ", "dim"))
        if not fast:
            return legend.append(f"{len(self._styles)} tokens", SLOW)
        legend.append(f"{len(self._styles) - fast} slow", SLOW).append(" and ", "dim")
        return legend.append(f"{fast} fast", FAST).append(" tokens", "dim")
