"""llama.cpp's diffusion program on the same weights. It has the plain sampler alone."""

import json
import re
import subprocess
from pathlib import Path

import gguf
import jax
import numpy as np

from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.models.transformer import Transformer

LAYER_NAMES = {
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "out": "attn_output",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}


def write_gguf(checkpoint: Checkpoint, model: Transformer, path: Path) -> None:
    """For the demo or a grown one, in float32."""
    sizes, writer = model.architecture, gguf.GGUFWriter(path, "llada")
    writer.add_context_length(checkpoint.description.context_length)
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(sizes.mlp_width)
    writer.add_block_count(len(sizes.layers))
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_layer_norm_rms_eps(sizes.norm_eps)
    writer.add_rope_freq_base(sizes.layers[0].rope_theta)
    writer.add_causal_attention(False)
    writer.add_diffusion_shift_logits(False)

    tokenizer = json.loads((checkpoint.source.folder / "tokenizer.json").read_text())["model"]
    known = sorted(tokenizer["vocab"], key=tokenizer["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(known + [f"[PAD{n}]" for n in range(len(known), sizes.vocab_size)])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["merges"]])
    writer.add_mask_token_id(checkpoint.conventions.mask_id)
    writer.add_eos_token_id(checkpoint.conventions.end_ids[0])
    writer.add_add_bos_token(False)
    writer.add_chat_template("{{ messages[0].content }}")  # It is given the rendered chat.

    assert model.head is not None and model.final_norm.weight is not None
    # A grown head rules tokens out by weights that overflow a quantised block's float16 scale.
    # Clipping them may change a token, but not a step's time.
    head = model.head.weight[...].clip(-(2**15), 2**15)
    tensors = {"token_embd": model.embedding[...], "output": head}
    tensors["output_norm"] = model.final_norm.weight[...]
    for index, layer in enumerate(model.layers):
        for ours, theirs in LAYER_NAMES.items():
            weight = getattr(layer, ours).weight[...]
            if ours in ("query", "key"):
                # Its RoPE turns neighbouring channels, where ours turns those half a head apart.
                halves = weight.reshape(-1, 2, sizes.head_size // 2, sizes.width)
                weight = halves.swapaxes(1, 2).reshape(weight.shape)
            tensors[f"blk.{index}.{theirs}"] = weight
    for name, tensor in jax.device_get(tensors).items():
        writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized(program: Path, model: Path, kind: str) -> Path:
    """By `llama-quantize`, which lies beside the diffusion program."""
    tool, copy = program.with_name("llama-quantize"), model.with_stem(kind)
    subprocess.run([tool, model, copy, kind], capture_output=True, check=True)
    return copy


def answer_seconds(
    program: Path, model: Path, prompt: str, positions: int, steps: int, threads: int
) -> float:
    """Of so many steps, without loading. `positions` counts the prompt's too."""
    # A step's end shows as the next one's start, and the first warms up. So two more are taken.
    flags = {"-m": model, "-p": prompt, "-ub": positions, "-t": threads, "--temp": 0}
    flags |= {"--diffusion-steps": steps + 2, "--diffusion-block-length": positions}
    words = [str(word) for pair in flags.items() for word in pair]
    log = subprocess.run([program, *words], capture_output=True, text=True, check=True).stderr
    # By the log's own clock, since the program may exit before it has printed its total.
    stamps = re.findall(r"(\d+)\.(\d\d)\.(\d{3})\.\d{3} I\s+diffusion step", log)
    _, first, *later = (60 * int(m) + int(s) + int(ms) / 1000 for m, s, ms in stamps)
    return (later[-1] - first) / len(later) * steps
