"""Text to tokens and back, by each family's conventions and with no remote code."""

import inspect
import json
import re
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from jax_slowfast.checkpoint.source import Source
from jax_slowfast.errors import InputError
from jax_slowfast.io.text import ENCODING, read_json_object, reading
from jax_slowfast.models.causality import Causality
from jax_slowfast.models.families.base import Description, Family

TEMPLATE, TOKENIZER_CONFIG = "chat_template.jinja", "tokenizer_config.json"
TOKENIZER_FILES = [
    "tokenizer.json",
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    TEMPLATE,
]
VOCABULARY_FILES = ["tokenizer.json", "vocab.json"]
SPARE_FILES = ["vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"]
"""They repeat what a tokenizer.json and its config say."""
AS_TEXT = "\ufdd0"
"""A noncharacter. Inside a special token's spelling, it says that this is ordinary text.

The mark lies in the text itself, since that passes through chat templates and through lm-eval.
"""
CHANNEL = "<|channel>", "thought\n"
"""Gemma opens a thought with this special token, and this label, which is no part of any text."""
CHUNK_CHARACTERS, TOKENS_PER_CUT = 65_536, 16
"""Characters that are counted at a time, and the most tokens that a cut between them may add."""


class NoMask(InputError):
    """Neither the config nor the tokenizer names a mask that the model knows."""


class Tokenizer:
    def __init__(
        self,
        folder: Path,
        description: Description,
        family: Family,
        borrowed_template: str | None,
        *,
        generation_end_ids: Sequence[int],
        chat: bool,
    ) -> None:
        self.backend = _load(folder)
        self._encoding = threading.Lock()
        """`split_special_tokens` sets a mode of the backend, which other threads would see."""
        self.backend.chat_template = borrowed_template or self.backend.chat_template
        self._template_options = family.template_options
        self.opening_ids, self.closing_ids = description.opening_ids, description.closing_ids
        added, turn_ends = self.backend.get_added_vocab(), family.turn_ends
        self.added: dict[str, int] = added
        for token, spare in family.spare_templates.items():
            if token in added and not self.backend.chat_template:
                self.backend.chat_template = spare

        # LLaDA-8B-Base carries the chat template, but not the tokens that it writes.
        self.template = template = str(self.backend.chat_template or "")
        if chat and not template:
            raise InputError(f"--chat needs a chat template, and {folder} has none")
        self.plain_markers = [
            marker
            for marker in turn_ends
            if marker in template and re.match(r"<\|", marker) and marker not in added
        ]
        self.chat_is_forced = chat and bool(self.plain_markers)
        self.chats = bool(template) and (chat or not self.plain_markers)
        end_ids = [*description.end_ids, *(added[end] for end in turn_ends if end in added)]
        further = [token for token in generation_end_ids if token not in end_ids]
        masks = description.mask_id, self.backend.mask_token_id
        if (eos := self.backend.eos_token_id) not in (None, *end_ids, *further, *masks):
            further.append(eos)
        self.further_end_ids = further
        """Those that only generation_config.json or the tokenizer names."""
        self.end_ids = tuple(dict.fromkeys(end_ids + further))
        self.end_texts = tuple(
            end for end in turn_ends if self.chats and end in template and end not in added
        )
        """Ends of a reply that are not single tokens, and so must be stop strings."""

        tokens = self.backend.added_tokens_decoder
        self.specials = {n: token.content for n, token in tokens.items() if token.special}
        """The tokens that `decode` leaves out."""

        self.vocab_size = vocab_size = description.architecture.vocab_size
        named = description.mask_id, self.backend.mask_token_id, added.get("<|mask|>")
        mask_id = next((token for token in named if token is not None), vocab_size)
        if family.has_mask and mask_id >= vocab_size:
            raise NoMask(f"{folder} names no mask token within the model's vocabulary")
        self.mask_id: int = mask_id if family.has_mask else vocab_size
        self._mask_text: str | None = self.backend.convert_ids_to_tokens(self.mask_id)
        reserved = {*self.specials, *self.end_ids, self.mask_id}
        self._reserved = {n: tokens[n].content for n in reserved & tokens.keys()}
        """The tokens that a message's text must not become."""
        spellings = {*self._reserved.values(), *filter(None, [self._mask_text])}
        self._spelling = _any_of(text for text in spellings if len(text) > 1)
        self._marked = _any_of(marked(text) for text in spellings if len(text) > 1)
        self._bos: list[int] = []
        """What the tokenizer puts before plain text, which a causal model was trained to expect."""
        if family.causality is Causality.TOKENS:
            self._bos = [n for n in self.backend.encode("")[:1] if n == self.backend.bos_token_id]

    def encode(self, text: str) -> list[int]:
        """The text's own tokens. Where it spells the mask token, that stays ordinary text."""
        if self._mask_text:
            text = text.replace(self._mask_text, marked(self._mask_text))
        if not self._marked.search(text):
            return self._encode(text)
        return [token for piece in self._spelling.split(text) for token in self._plain(piece)]

    def is_longer(self, text: str, limit: int) -> bool:
        """Whether a long text surely has over `limit` tokens. Encoding it whole takes gigabytes."""
        pieces = (
            text[start : start + CHUNK_CHARACTERS]
            for start in range(0, len(text), CHUNK_CHARACTERS)
        )
        counts = accumulate(len(self.encode(piece)) - TOKENS_PER_CUT for piece in pieces)
        return len(text) > CHUNK_CHARACTERS and any(count > limit for count in counts)

    def encode_prompt(self, text: str, *, templated: bool = False) -> list[int]:
        """A chat template writes the BOS token itself, if its model wants one."""
        ids, opening = self.encode(text), [*self.opening_ids, *([] if templated else self._bos)]
        return ids if ids[: len(opening)] == opening else opening + ids

    def encode_suffix(self, text: str) -> list[int]:
        return [*self.encode(text), *self.closing_ids]

    def tokens_for(self, text: str) -> list[int]:
        """The single tokens that spell the text, as it is or after a space."""
        forms = [self.encode(form) for form in (text, f" {text}" if text[:1].strip() else text)]
        spelt = [ids[0] for ids in forms if len(ids) == 1]
        # An unknown word is one token too.
        if found := [n for n in spelt if self.decode([n], keep=[n]).strip() == text.strip()]:
            return found
        pieces = ", ".join(repr(self.decode([n], keep=[n])) for n in forms[0][:8])
        raise InputError(
            f"cannot ban {text[:80]!r}, which is not one token: it is read as {pieces}", "ban"
        )

    def with_bos(self, text: str) -> str:
        if not (bos := self.backend.bos_token):
            raise InputError("this model's tokenizer has no BOS token")
        return bos + text.removeprefix(bos)

    def takes(self, variable: str) -> bool:
        """Whether the chat template reads a variable of this name, which a user may then set."""
        from transformers.utils.chat_template_utils import render_jinja_template

        functions = self.backend.apply_chat_template, render_jinja_template
        taken = {name for each in functions for name in inspect.signature(each).parameters}
        if variable in {*taken, "messages", *self.backend.special_tokens_map}:
            return False
        return variable.isidentifier() and bool(re.search(rf"\b{variable}\b", self.template))

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        new_turn: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The text up to where the model's reply starts or, without `new_turn`, goes on."""
        if not self.chats and self.plain_markers:
            raise InputError(
                f"this model's chat template writes {self.plain_markers[0]}, which is none of its "
                "tokens: add --chat if it was tuned that way, or give a prompt in place of messages"
            )
        if not self.chats:
            raise InputError("this model has no chat template: give a prompt in place of messages")
        try:
            text = self.backend.apply_chat_template(
                self._as_text(list(messages)),
                add_generation_prompt=new_turn,
                continue_final_message=not new_turn,
                tokenize=False,
                tools=self._as_text(tools),
                **{**self._template_options, **self._as_text(variables or {})},
            )
            return text.encode().decode()  # No tokenizer takes half of a surrogate pair.
        except Exception as error:  # A template can raise anything.
            raise InputError(f"the chat template refused the messages: {error}") from None

    def decode(self, ids: Sequence[int], *, keep: Collection[int] = ()) -> str:
        """Without special tokens, but for those in `keep`."""
        if keep:
            ids = [token for token in ids if token in keep or token not in self.specials]
        return self.backend.decode(
            ids, skip_special_tokens=not keep, clean_up_tokenization_spaces=False
        )

    def pieces(self, ids: Sequence[int | None]) -> list[str | None]:
        """What each token adds to the text. A character of several tokens comes with the last."""
        pieces = [*self._decoded_in_turn(ids)]
        channel, label = self.added.get(CHANNEL[0], -1), ""
        for place, (token, piece) in enumerate(zip(ids, pieces, strict=True)):
            if token == channel:
                label = CHANNEL[1]
            elif piece and label.startswith(piece):
                pieces[place], label = "", label.removeprefix(piece)
            else:
                label = ""
        return pieces

    @cached_property
    def is_byte_level(self) -> bool:
        """Whether a text is its tokens' bytes in a row. Some decoders add and drop spaces."""
        decoder = self.backend.backend_tokenizer.decoder
        described = json.loads(decoder.__getstate__()) if decoder else {"type": None}
        kinds = [part["type"] for part in described.get("decoders", [described])]
        return kinds in (["ByteLevel"], ["Replace", "ByteFallback", "Fuse"])

    def _decoded_in_turn(self, ids: Sequence[int | None]) -> Iterator[str | None]:
        from tokenizers.decoders import DecodeStream

        backend, stream = self.backend.backend_tokenizer, DecodeStream(skip_special_tokens=True)
        for token in ids:
            try:
                yield None if token is None else stream.step(backend, token) or ""
            except Exception:  # Under byte fallback, one stray byte undoes the characters before.
                stream = DecodeStream(skip_special_tokens=True)
                yield f"\ufffd{stream.step(backend, token) or ''}"

    def _as_text(self, value: Any) -> Any:
        """With every special token that its texts spell marked as ordinary text."""
        if isinstance(value, Mapping):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self._as_text, value)]
        if isinstance(value, str):
            while self._spelling.search(value):  # One spelling may overlap the next.
                value = self._spelling.sub(lambda found: marked(found[0]), value)
        return value

    def _plain(self, text: str) -> list[int]:
        """For a text between special tokens, in which some spellings may be marked."""
        unmarked = self._marked.sub(lambda found: found[0].replace(AS_TEXT, ""), text)
        ids = self._encode(unmarked, split_special_tokens=unmarked != text)
        spelt = (n for n in ids if n in self._reserved and n != self.backend.unk_token_id)
        if unmarked != text and (self.mask_id in ids or next(spelt, None) is not None):
            # The vocabulary itself has the spelling, so it must be cut at the mark.
            return [token for piece in text.split(AS_TEXT) for token in self._encode(piece)]
        return ids

    def _encode(self, text: str, **options: bool) -> list[int]:
        with self._encoding:
            return self.backend.encode(text, add_special_tokens=False, verbose=False, **options)


def marked(spelling: str) -> str:
    return spelling[0] + AS_TEXT + spelling[1:]


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def read_template(source: Source) -> str | None:
    if source.holds(TEMPLATE):
        with reading(path := source.folder / TEMPLATE):
            return path.read_text(ENCODING)
    if not source.holds(TOKENIZER_CONFIG):
        return None
    template = read_json_object(source.folder / TOKENIZER_CONFIG).get("chat_template")
    if isinstance(template, list):  # Of named ones, as transformers once saved them.
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template


def _load(folder: Path) -> Any:
    """Names the class, since `AutoTokenizer` would ask to run the checkpoint's own code."""
    import transformers

    loader: Any
    if (folder / "tokenizer.json").is_file():
        loader = transformers.PreTrainedTokenizerFast
    elif (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        loader = transformers.Qwen2Tokenizer
    else:
        raise InputError(f"{folder} lacks tokenizer.json, or vocab.json with merges.txt")
    try:
        return loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise InputError(f"the tokenizer files in {folder} cannot be read: {error}") from None
