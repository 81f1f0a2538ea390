"""Holds a conversation with a model in the terminal."""

import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.output import create_output

from jax_slowfast.checkpoint.tokenizer import Tokenizer
from jax_slowfast.cli import flags, shell
from jax_slowfast.cli.launch import open_model
from jax_slowfast.errors import InputError
from jax_slowfast.io.terminal import notice, print_utf8, printable
from jax_slowfast.serving.conversation import Conversation
from jax_slowfast.viz.terminal import LiveCanvas

KEYS = "Ctrl-C stops an answer, /clear starts anew, and /exit or Ctrl-D ends the chat"


def build_parser() -> shell.Parser:
    parser = shell.Parser("chat", __doc__)
    group = parser.add_argument_group("conversation")
    add = group.add_argument
    add("--system", metavar="TEXT", help="a system message, which is never dropped")
    add("--stop", action="append", default=[], metavar="TEXT", help="a stop string; repeatable")
    flags.add_prompt_limit_flag(group)
    flags.add_model_flags(parser, many_hosts=False)
    flags.add_settings_flags(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return shell.exit_status(_chat, argv)


def _chat(argv: Sequence[str] | None) -> int:
    arguments = flags.parse(build_parser, argv)
    if arguments.batch_size not in (None, 1):
        raise InputError("--batch-size would have no effect: a chat is one sequence")
    arguments.batch_size = 1
    settings, generator = flags.settings_from(arguments), open_model(arguments)
    conversation = Conversation(
        generator,
        settings,
        system=arguments.system,
        stops=arguments.stop,
        max_prompt_tokens=arguments.max_prompt_tokens,
    )
    is_typed, status = sys.stdin.isatty(), 0
    # With no screen to draw the line on, the terminal itself shows what is typed.
    screen = next((file for file in (sys.stderr, sys.stdout) if is_typed and file.isatty()), None)
    if is_typed and (toy := conversation.toy):
        notice(f"note: {toy['note']} Try: {toy['questions'][0]}")
    for text in filter(None, map(str.strip, _typed(screen) if screen else _piped())):
        if text == "/exit":
            break
        if text == "/clear":
            conversation.clear()
            notice("note: the conversation starts anew")
            continue
        try:
            _answer(conversation, text, generator.checkpoint.tokenizer)
        except InputError as error:
            notice(f"error: {error}")
            status = 0 if is_typed else shell.SOME_ROWS_FAILED
    return status


def _typed(screen: TextIO) -> Iterator[str]:
    print(KEYS, file=screen, flush=True)
    session: PromptSession[str] = PromptSession("\n> ", output=create_output(screen))
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:  # It discards the line, as in a shell.
            continue
        except EOFError:
            return


def _piped() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"standard input, line {number}: not UTF-8 text") from None


def _answer(conversation: Conversation, text: str, tokenizer: Tokenizer) -> None:
    live = LiveCanvas(tokenizer) if sys.stdout.isatty() and sys.stderr.isatty() else None
    frame, began = None, time.perf_counter()
    with _interrupt_as_a_flag() as is_stopped:
        try:
            for frame in conversation.ask(text, is_stopped):
                if live:
                    live.show(frame)
        finally:
            if live:
                live.close()
    result, seconds = frame.result if frame else None, time.perf_counter() - began
    if result and result.error:
        raise InputError(result.error)
    if frame and live:
        live.print_answer(frame.text)
    elif frame:
        print_utf8((printable(frame.text) if sys.stdout.isatty() else frame.text) + "\n")
    if result is None:
        notice("note: the answer was stopped")
        return
    if live:
        notice(f"answered in {result.tokens} tokens, {result.tokens / seconds:.1f} tokens a second")
    if not (result.text.strip() or result.reasoning_content):
        why = f" {conversation.toy['note']}" if conversation.toy else ""
        notice(f"note: the model wrote nothing, so this turn is forgotten.{why}")
    elif result.finish_reason == "length":
        notice("note: the answer reached --gen-length, and may be cut short")


@contextmanager
def _interrupt_as_a_flag() -> Iterator[Callable[[], bool]]:
    """An exception in the middle of a step would lose the batch. A second Ctrl-C still raises."""
    interrupted = False

    def note(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        signal.signal(signal.SIGINT, before)

    before = signal.signal(signal.SIGINT, note)
    try:
        yield lambda: interrupted
    finally:
        signal.signal(signal.SIGINT, before)
