"""The real config, index and tokenizer files of LLaDA, Dream, SDAR and DiffusionGemma."""

import json
import math
import shutil

import pytest
import tokenizers
from support import edit_json

from jax_slowfast.checkpoint.fused import fused_parts
from jax_slowfast.checkpoint.published import INDEX, read_index
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.checkpoint.tensors import parameters
from jax_slowfast.config.settings import Settings
from jax_slowfast.decoding.resolve import resolve
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Request
from jax_slowfast.jobs.inputs import InputFile
from jax_slowfast.models.transformer import abstract_model
from scripts.absent_devices.full_size import conventions_for
from scripts.benchmarks.shapes import SHAPES
from scripts.grow import grow

pytestmark = pytest.mark.external
DREAM, SDAR = "Dream-v0-Instruct-7B", "SDAR-8B-Chat"


@pytest.mark.parametrize("name", ["LLaDA-8B-Base", "LLaDA-8B-Instruct", "LLaDA-1.5", DREAM, SDAR])
def test_every_tensor_is_used_once_and_the_sizes_add_up(shared, name):
    folder = shared / "published" / name
    checkpoint = Checkpoint(str(folder))
    assert checkpoint.placements.keys() == read_index(folder / INDEX).keys()
    filled = [path for _, paths in checkpoint.placements.values() for path in paths]
    weights = parameters(abstract_model(checkpoint.description.architecture))
    assert sorted(filled) == sorted(weights)
    assert len(filled) == len(checkpoint.placements)
    total_size = json.loads((folder / INDEX).read_text())["metadata"]["total_size"]
    assert 2 * sum(math.prod(weight.shape) for weight in weights.values()) == total_size
    assert 2 * sum(math.prod(shape) for shape, _ in checkpoint.placements.values()) == total_size


def test_the_scripts_measure_the_published_shapes(shared, tmp_path):
    llada, dream = (Checkpoint(str(shared / "published" / n)) for n in ("LLaDA-8B-Instruct", DREAM))
    assert llada.description.architecture == SHAPES["llada-8b"]
    assert dream.description.architecture == SHAPES["dream-7b"]
    assert grow(tmp_path / "grown", llada.config.entries).placements == llada.placements


@pytest.mark.parametrize(("size", "billions"), [("mini", 16.26), ("flash", 102.89)])
def test_llada2s_configs_give_its_published_sizes(shared, size, billions):
    checkpoint = Checkpoint(str(shared / "published" / f"LLaDA2.0-{size}"))
    architecture = checkpoint.description.architecture
    weights = parameters(abstract_model(architecture)).values()
    assert round(sum(math.prod(weight.shape) for weight in weights) / 1e9, 2) == billions
    assert (checkpoint.description.mask_id, checkpoint.description.end_ids) == (156895, (156892,))
    if size == "mini":
        counts = (shape[0] if "*" in n else 1 for n, (shape, _) in checkpoint.placements.items())
        assert sum(counts) == 14_813 and architecture == SHAPES["llada2-mini"]


def test_sdars_template_and_end_tokens(shared, tmp_path):
    """With Dream's vocabulary, which is Qwen's too."""
    for path in (shared / "published" / SDAR).iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(shared / "published" / DREAM / name, tmp_path / name)
    checkpoint = Checkpoint(str(tmp_path))
    assert checkpoint.description.architecture == SHAPES["sdar-8b"]
    assert (checkpoint.tokenizer.mask_id, checkpoint.tokenizer.end_ids) == (
        151669,
        (151643, 151645),
    )
    ids = Generator(checkpoint).encoder.prompt(Request("Hello"))
    assert ids == [151644, 872, 198, 9707, 151645, 198, 151644, 77091, 198]


def test_dreams_tokenizer_and_template(shared):
    checkpoint = Checkpoint(str(shared / "published" / DREAM))
    tokenizer = checkpoint.tokenizer
    for text, ids in {
        "Hello, world!": [9707, 11, 1879, 0],
        "caf\u00e9 na\u00efve": [924, 58858, 94880, 586],
        "cafe\u0301 nai\u0308ve": [924, 58858, 94880, 586],
        "你好，世界": [108386, 3837, 99489],
        "def f(x):\n    return x + 12\n": [
            750,
            282,
            2075,
            982,
            262,
            470,
            856,
            488,
            220,
            16,
            17,
            198,
        ],
    }.items():
        assert tokenizer.encode(text) == ids
    assert tokenizer.backend.encode("a<|mask|><|im_end|>") == [64, 151666, 151645]
    assert 151666 not in tokenizer.encode("a<|mask|>")
    assert Generator(checkpoint).encoder.prompt(Request("What is 2+2?")) == [
        *(151644, 8948, 198, 2610, 525, 264, 10950, 17847, 13, 151645, 198, 151644, 872, 198),
        *(3838, 374, 220, 17, 10, 17, 30, 151645, 198, 151644, 77091, 198),
    ]
    assert (tokenizer.mask_id, tokenizer.end_ids) == (151666, (151643, 151645))
    assert tokenizer.decode([9707, 152000]) == "Hello"
    assert checkpoint.description.context_length == 2048


def test_diffucoder_ends_at_its_pad_and_is_lent_dreams_template(shared, tmp_path):
    """With a stand-in: Dream's files, with the pad token added and the template taken out."""
    for path in (shared / "published" / DREAM).iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    added = json.loads((tmp_path / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    added["151667"] = added["151666"] | {"content": "<|dlm_pad|>"}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added, chat_template=...)
    coder, dream = (Checkpoint(str(f)).tokenizer for f in (tmp_path, shared / "published" / DREAM))
    assert coder.end_ids == (151643, 151645, 151667)
    chat = [{"role": role, "content": " Hi\n"} for role in ("system", "user", "assistant", "user")]
    for messages, new_turn in ((chat, True), (chat[1:2], True), (chat[1:3], False)):
        ours, theirs = (each.render_chat(messages, new_turn=new_turn) for each in (coder, dream))
        assert ours == theirs


@pytest.mark.parametrize("name", ["LLaDA-8B-Base", "LLaDA-8B-Instruct", "LLaDA-1.5"])
def test_lladas_template_and_end_tokens(shared, tmp_path, name):
    """With a stand-in for tokenizer.json that has the real special tokens, and one word."""
    for path in (shared / "published" / name).iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    added = json.loads((tmp_path / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    vocabulary = {f"t{index}": index for index in range(126080)}
    vocabulary |= {token["content"]: int(index) for index, token in added.items()}
    stand_in = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="t0"))
    stand_in.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    stand_in.save(str(tmp_path / "tokenizer.json"))

    checkpoint = Checkpoint(str(tmp_path))
    ids = Generator(checkpoint).encoder.prompt(Request("t7"))
    assert checkpoint.conventions.mask_id == 126336
    if name == "LLaDA-8B-Base":
        assert (ids, checkpoint.conventions.end_ids) == ([7], (126081,))
    else:
        assert ids == [126080, 126346, 0, 126347, 7, 126348, 126346, 0, 126347]
        assert checkpoint.conventions.end_ids == (126081, 126348)


def test_gsm8k_reads_as_prompts(shared):
    rows = list(InputFile(shared / "data/gsm8k-test.jsonl", "gsm8k", "question"))
    assert len(rows) == 1319
    assert rows[0].request.prompt.startswith("Janet")
    assert rows[0].extras["answer"].endswith("#### 18")


GEMMA = "diffusiongemma-26B-A4B-it"


def test_diffusion_gemmas_config_and_index(shared):
    checkpoint = Checkpoint(str(shared / "published" / GEMMA))
    assert checkpoint.description.architecture == SHAPES["diffusion-gemma"]
    shapes = {name: shape for name, (shape, _) in checkpoint.placements.items()}
    fused = fused_parts(shapes, checkpoint.family)
    listed = read_index(shared / "published" / GEMMA / INDEX)
    assert {fused[name].tensor if name in fused else name for name in shapes} == {
        name for name in listed if not name.startswith(checkpoint.family.skipped)
    }
    assert {part.shape for part in fused.values()} == {(128, 1408, 2816), (128, 2816, 704)}
    assert round(sum(map(math.prod, shapes.values())) / 1e9, 2) == 25.25
    found = resolve(Settings(), conventions_for(SHAPES["diffusion-gemma"])).in_force()
    assert checkpoint.defaults.items() <= found.items() and len(checkpoint.defaults) == 9


def test_diffusion_gemmas_template_and_end_tokens(shared, tmp_path):
    """With a vocabulary of bytes, since its own is not among the files."""
    for path in (shared / "published" / GEMMA).iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    special = {"<pad>": 0, "<eos>": 1, "<bos>": 2, "<|tool_response>": 50}
    special |= {"<|turn>": 105, "<turn|>": 106}
    free = (n for n in range(300) if n not in special.values())
    letters = dict(zip(tokenizers.pre_tokenizers.ByteLevel.alphabet(), free, strict=False))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(special | letters, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([*special])
    backend.save(str(tmp_path / "tokenizer.json"))
    checkpoint = Checkpoint(str(tmp_path))
    assert checkpoint.tokenizer.end_ids == (1, 106, 50) and not checkpoint.conventions.has_mask
    ids = Generator(checkpoint).encoder.prompt(Request("Hi<turn|>"))
    assert (
        checkpoint.tokenizer.backend.decode(ids)
        == "<bos><|turn>user\nHi<turn|><turn|>\n<|turn>model\n"
    )
    assert (ids.count(2), ids.count(106)) == (1, 1)
