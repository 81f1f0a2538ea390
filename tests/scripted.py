"""Chat models that say what a script tells them, with the published chat templates.

Their tokenizers have a token for each byte, and the real ones' markers. A user's message names the
script, which has a reply for each number of tool results so far. As a plugin, it registers them.
"""

import json
import os
import re
from functools import cache, partial
from pathlib import Path

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import jax_slowfast as sf

Q = '<|"|>'
QWEN_MARKERS = ["<tool_call>", "</tool_call>"]
GEMMA_MARKERS = ["<|turn>", "<|think|>", "<|channel>", "<channel|>", "<|tool>", "<tool|>", Q]
GEMMA_MARKERS += ["<|tool_call>", "<tool_call|>", "<tool_response|>", "<bos>"]
MODELS = {
    # The folder, the end tokens, the other special tokens, and added tokens that are not special.
    "dream": ("Dream-v0-Instruct-7B", ["<|im_end|>"], ["<|im_start|>"], QWEN_MARKERS),
    "sdar": (
        "SDAR-8B-Chat",
        ["<|im_end|>"],
        ["<|im_start|>"],
        [*QWEN_MARKERS, "<think>", "</think>"],
    ),
    "gemma": ("diffusiongemma-26B-A4B-it", ["<turn|>", "<|tool_response>"], GEMMA_MARKERS, []),
}
PROMPT_ENDS = [
    "<|im_start|>assistant\n",
    "<|im_start|>assistant\n<think>\n\n</think>\n\n",
    "<|turn>model\n",
    "<tool_response|>",
    "<tool_response|><|channel>thought\n",
]
SETTINGS = {"sampler": "threshold", "threshold": 0.9, "gen_length": 176}
BY_BYTE = {"sampler": "threshold", "threshold": 1}

PLACE = {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "maximum": 7}}
PARAMETERS = {"type": "object", "properties": PLACE, "required": ["city", "days"]}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "A forecast.", "parameters": PARAMETERS},
}
CLOCK = {"type": "function", "function": {"name": "get-time"}}
OSLO = {"name": "weather", "arguments": {"city": "Oslo", "days": 2}}
TIME = {"name": "get-time", "arguments": {}}


def hermes(*calls):
    return "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)


GEMMA_OSLO = f"<|tool_call>call:weather{{city:{Q}Oslo{Q},days:2}}<tool_call|>"
SCRIPTS = {
    "dream": {
        "forecast": [hermes(OSLO), "It is {result} in Oslo."],
        "both": [f"Let me see.\n{hermes(OSLO, TIME)}"],
        "around": [f"Så, Oslo.\n{hermes(OSLO)} Oslo{hermes(TIME)}!"],
        "broken": ['<tool_call>\n{"name": weather}\n</tool_call>'],
        "month": [hermes({"name": "weather", "arguments": {"city": "Oslo", "days": 30}})],
        "hello": ["Hello 🌍!"],
        "number": ["7"],
    },
    "sdar": {
        "forecast": [f"<think>\nLook it up.\n</think>\n\n{hermes(OSLO)}"],
        "number": ["<think>\nThree and four.\n</think>\n\n7"],
        "tags": ["Write <think> first."],
    },
    "gemma": {
        "forecast": [
            f"<|channel>thought\nLook it up.\n<channel|>{GEMMA_OSLO}<|tool_response>",
            "Now I know.\n<channel|>It is {result} in Oslo.",
        ],
        "month": [GEMMA_OSLO.replace("days:2", "days:30") + "<|tool_response>"],
        "hello": ["<|channel>thought\n<channel|>Hello 🌍!\nBye."],
        "number": ["<|channel>thought\nThree and four.\n<channel|>7"],
    },
}


@cache
def tokenizer_of(name):
    folder, ends, special, plain = MODELS[name]
    folder = Path(os.environ["SLOWFAST_TEST_FILES"]) / "published" / folder
    if name == "gemma":  # Its own kind of decoder, with a token <0xNN> for each byte.
        vocabulary = {f"<0x{n:02X}>": n for n in range(256)} | {"▁": 256}
        backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(steps)
    else:
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*ends, *special, "<|mask|>"])
    backend.add_tokens([AddedToken(text, normalized=False) for text in plain])
    if (file := folder / "chat_template.jinja").exists():
        template = file.read_text()
    else:
        template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template,
        mask_token="<|mask|>",
        eos_token=ends[0],
        bos_token="<bos>" if name == "gemma" else None,
    )


@cache
def encoded(name, text):
    return tokenizer_of(name).encode(text, add_special_tokens=False)


def logits_of(name, tokens):
    """Where it is kept from its script, it closes what is open."""
    tokenizer = tokenizer_of(name)
    tokens, encode = tokens.tolist(), partial(encoded, name)
    # No token is lost in a string of their ids, as a part of a character would be in a text.
    spelt = "".join(map(chr, tokens))
    ends = ["".join(map(chr, encode(text))) for text in PROMPT_ENDS]
    start = max((spelt.rfind(end) + len(end) for end in ends if end in spelt), default=0)
    prompt = tokenizer.backend_tokenizer.decode(tokens[:start], skip_special_tokens=False)
    script = SCRIPTS[name].get(["", *re.findall(r"user\n(\w+)", prompt)][-1], [""])
    results = re.findall(rf"(?:<tool_response>\n|value:{re.escape(Q)})([^<\n]*)", prompt)
    reply = script[min(len(results), len(script) - 1)].replace("{result}", "".join(results))
    logits = np.zeros((len(tokens), len(tokenizer)), np.float32)
    for rank, text in enumerate(["}", Q if name == "gemma" else '"', MODELS[name][1][0]], 1):
        logits[:, encode(text)[0]] = rank
    said = [*encode(reply), *encode(MODELS[name][1][0]) * len(tokens)][: len(tokens) - start]
    logits[np.arange(start, len(tokens)), said] = 14
    return logits


@cache
def chat_model(name):
    tokenizer = tokenizer_of(name)
    network = sf.HostModel(partial(logits_of, name), len(tokenizer))
    end_ids = tokenizer.convert_tokens_to_ids(MODELS[name][1])
    return sf.text_model(
        network, tokenizer, context_length=2048, end_ids=end_ids, mesh="data=1", batch_size=2
    )


sf.register_model("scripted-dream")(lambda: chat_model("dream"))
sf.register_model("scripted-gemma")(lambda: chat_model("gemma"))
