"""Reading published folders and the hub, and converting."""

import json
import shutil
import signal
import subprocess
import sys
import weakref

import huggingface_hub
import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file, save_file
from support import REFERENCE, edit_json, weights

from jax_slowfast import convert
from jax_slowfast.checkpoint.published import INDEX, PublishedTensors
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.errors import InputError

SHARD = "model-00002-of-00002.safetensors"
BLOCKS = "model.transformer.blocks"
HEAD = "model.transformer.ff_out.weight"


def rewrite(folder, name, tensor, *, index=True):
    """Puts a tensor into its shard or, with None, takes it out."""
    listed = json.loads((folder / INDEX).read_text())["weight_map"]
    shard = listed.setdefault(name, SHARD)
    tensors = {**load_file(folder / shard), name: tensor}
    if tensor is None:
        del tensors[name], listed[name]
    save_file(tensors, folder / shard)
    if index:
        edit_json(folder / INDEX, weight_map=listed)


def point(folder, shard):
    listed = json.loads((folder / INDEX).read_text())["weight_map"]
    edit_json(folder / INDEX, weight_map={**listed, HEAD: shard})


def only_pickles(folder):
    for path in folder.glob("model*"):
        path.unlink()
    (folder / "pytorch_model.bin").write_bytes(b"never read")


ONES = np.ones((200, 64), np.float32)
DAMAGE = {
    "missing shard": (lambda f: (f / SHARD).unlink(), f"lacks the shard {SHARD}"),
    "cut shard": (
        lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-9]),
        f"{SHARD} is truncated",
    ),
    "empty shard": (lambda f: (f / SHARD).write_bytes(b""), f"{SHARD} is truncated"),
    "missing tensor": (lambda f: rewrite(f, HEAD, None), f"lacks the tensor {HEAD}"),
    "tensor only in index": (lambda f: rewrite(f, HEAD, None, index=False), f"tensor {HEAD}"),
    "surplus bias": (lambda f: rewrite(f, f"{BLOCKS}.0.q_proj.bias", ONES[0]), "q_proj.bias"),
    "surplus layer": (lambda f: rewrite(f, f"{BLOCKS}.9.q_proj.weight", ONES), "9.q_proj"),
    "tensor twice": (lambda f: rewrite(f, f"_orig_mod.{HEAD}", ONES), "holds both"),
    "GPTQ's tensors": (lambda f: rewrite(f, f"{BLOCKS}.0.q_proj.qweight", ONES), "is quantized"),
    "GPTQ's config": (
        lambda f: edit_json(f / "config.json", quantization_config={"quant_method": "gptq"}),
        "is quantized (config.json has quantization_config for gptq)",
    ),
    "wrong shape": (lambda f: rewrite(f, HEAD, ONES[:9]), f"{HEAD} has shape (9, 64)"),
    "wrong dtype": (lambda f: rewrite(f, HEAD, ONES.astype(np.int32)), f"{HEAD} is I32"),
    "index goes up": (lambda f: point(f, f"../llada/{SHARD}"), "beside it"),
    "index is absolute": (lambda f: point(f, str(f / SHARD)), "beside it"),
    "index names a pickle": (lambda f: point(f, "pytorch_model.bin"), "not a safetensors file"),
    "only pickles": (only_pickles, "pickled weights are never loaded"),
    "no config": (lambda f: (f / "config.json").unlink(), "no config.json"),
    "cut config": (lambda f: (f / "config.json").write_text('{\n"a":'), "config.json, line 2"),
    "no tokenizer": (lambda f: (f / "tokenizer.json").unlink(), "lacks tokenizer.json"),
    "cut tokenizer": (lambda f: (f / "tokenizer.json").write_text("{"), "tokenizer files"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_named_and_nothing_is_written(llada_copy, tmp_path, capsys, case):
    damage, named = DAMAGE[case]
    damage(llada_copy)
    assert convert.main([str(llada_copy), str(tmp_path / "out")]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert named in message
    assert list(tmp_path.iterdir()) == [llada_copy]


@pytest.mark.parametrize(("name", "dtype"), [("llada-tiny", None), ("dream-tiny", "float32")])
def test_a_conversion_is_self_contained_and_exact(tmp_path, name, dtype):
    source = shutil.copytree(REFERENCE / name, tmp_path / "source")
    assert (
        convert.main([str(source), str(tmp_path / "out"), *(["--dtype", dtype] if dtype else [])])
        == 0
    )
    shutil.rmtree(source)
    moved = (tmp_path / "out").rename(tmp_path / "moved")

    np.testing.assert_equal(weights(moved), weights(REFERENCE / name))
    converted, original = Checkpoint(str(moved)), Checkpoint(str(REFERENCE / name))
    assert converted.tokenizer.encode("w3 w9") == [3, 9]
    assert converted.conventions == original.conventions
    assert converted.fingerprint() == original.fingerprint()
    plain_orbax = ocp.PyTreeCheckpointer().restore(moved / "weights")
    assert plain_orbax.keys() == original.tensors.shapes.keys()
    assert {str(tensor.dtype) for tensor in plain_orbax.values()} == {dtype or "bfloat16"}


@pytest.mark.parametrize("leftover", [".out.partial-x", "out/.out.partial-x"])
def test_a_killed_conversions_leftover_is_cleared(tmp_path, leftover):
    (tmp_path / leftover / "checkpoint").mkdir(parents=True)
    assert convert.main([str(REFERENCE / "llada-tiny"), str(tmp_path / "out")]) == 0
    assert not list(tmp_path.rglob(".*"))


def test_sigterm_leaves_nothing(tmp_path, monkeypatch):
    target = "jax_slowfast.checkpoint.converted.write_tensors"
    monkeypatch.setattr(target, lambda *_: signal.raise_signal(signal.SIGTERM))
    assert convert.main([str(REFERENCE / "llada-tiny"), str(tmp_path / "out")]) == 130
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_told_in_one_line(tmp_path):
    # Without -B, Python would leave its own cached bytecode cut short.
    command = 'ulimit -f 40; exec "$0" -B -m jax_slowfast.convert demo "$1"'
    ended = subprocess.run(
        ["sh", "-c", command, sys.executable, tmp_path / "out"], capture_output=True, text=True
    )
    assert ended.stderr == f"error: cannot write {tmp_path / 'out'}: File too large\n"
    assert ended.returncode == 2 and not list(tmp_path.iterdir())


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path):
    before = tmp_path.stat().st_ino
    assert convert.main([str(REFERENCE / "llada-tiny"), str(tmp_path)]) == 0
    assert tmp_path.stat().st_ino == before and not list(tmp_path.glob(".*"))
    np.testing.assert_equal(weights(tmp_path), weights(REFERENCE / "llada-tiny"))


def test_format_version_1_still_opens():
    np.testing.assert_equal(
        weights(REFERENCE / "llada-tiny-converted-v1"), weights(REFERENCE / "llada-tiny")
    )


def test_a_newer_format_or_a_cut_conversion_is_refused(tmp_path):
    folder = shutil.copytree(REFERENCE / "llada-tiny-converted-v1", tmp_path / "out")
    largest = max(
        (path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )
    largest.write_bytes(b"")
    with pytest.raises(InputError, match="truncated or damaged"):
        weights(folder)
    edit_json(folder / "slowfast.json", format_version=99)
    with pytest.raises(InputError, match="format version 99"):
        weights(folder)


def test_conversion_lets_each_tensor_go(tmp_path, monkeypatch):
    read, seen, held = PublishedTensors.read, [], []

    def watched(self, name):
        held.append(sum(reference() is not None for reference in seen))
        tensor = read(self, name)
        seen.append(weakref.ref(tensor))
        return tensor

    monkeypatch.setattr(PublishedTensors, "read", watched)
    assert convert.main([str(REFERENCE / "llada-tiny"), str(tmp_path / "out")]) == 0
    assert len(held) == 30
    assert max(held) <= 2


def test_a_failed_conversion_leaves_nothing(tmp_path, monkeypatch, capsys):
    read = PublishedTensors.read

    def failing(self, name):
        if name == HEAD:
            raise OSError(28, "No space left on device")
        return read(self, name)

    monkeypatch.setattr(PublishedTensors, "read", failing)
    assert convert.main([str(REFERENCE / "llada-tiny"), str(tmp_path / "out")]) == 2
    assert "No space left" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_output_that_exists_is_left_alone(llada_copy):
    before = sorted(llada_copy.iterdir())
    assert convert.main(["demo", str(llada_copy)]) == 2
    assert sorted(llada_copy.iterdir()) == before


def test_a_checkpoints_own_code_is_never_run_or_copied(llada_copy, tmp_path):
    (llada_copy / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(llada_copy / "config.json", auto_map={"AutoConfig": "custom.ConfigFile"})
    auto_map = {"AutoTokenizer": ["custom.Tokenizer", None]}
    edit_json(llada_copy / "tokenizer_config.json", auto_map=auto_map, trust_remote_code=True)
    assert convert.main([str(llada_copy), str(tmp_path / "out")]) == 0
    assert not (tmp_path / "ran").exists()
    assert not list((tmp_path / "out").rglob("*.py"))


def test_other_weights_have_another_fingerprint(llada_copy):
    before = Checkpoint(str(llada_copy)).fingerprint()
    rewrite(llada_copy, HEAD, ONES)
    assert Checkpoint(str(llada_copy)).fingerprint() != before


def test_a_hub_id_fetches_the_config_first_and_then_one_revision(tmp_path, monkeypatch):
    snapshot, calls = tmp_path / "0123abc", []
    snapshot.mkdir()

    def download(repo_id, revision, allow_patterns, tqdm_class):
        calls.append((repo_id, revision))
        for name in allow_patterns:
            if (REFERENCE / "dream-tiny" / name).exists():
                shutil.copy(REFERENCE / "dream-tiny" / name, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    checkpoint = Checkpoint("someone/dream")
    assert [path.name for path in snapshot.iterdir()] == ["config.json"]
    assert checkpoint.tokenizer.encode("w1") == [1]
    assert len(checkpoint.tensors.shapes) == 39
    assert calls[0] == ("someone/dream", None)
    assert set(calls[1:]) == {("someone/dream", "0123abc")}


def test_offline_a_listed_file_may_lack_unless_it_is_needed(tmp_path, monkeypatch):
    snapshot = shutil.copytree(REFERENCE / "dream-tiny", tmp_path / "0123abc")
    lacking = {"vocab.json", "merges.txt", "model.safetensors", "adapter_config.json"}

    def offline(repo_id, *, allow_patterns, **_):
        """As the hub's client does, once it has cached a listing of the repository."""
        if missing := lacking.intersection(allow_patterns):
            raise huggingface_hub.errors.LocalEntryNotFoundError(
                f"the cached snapshot lacks {missing}"
            )
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    assert Checkpoint("someone/dream").fingerprint() == Checkpoint(str(snapshot)).fingerprint()
    lacking.add("chat_template.jinja")
    with pytest.raises(InputError, match=r"lacks .*chat_template"):
        Checkpoint("someone/dream").fingerprint()


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        ("GatedRepoError", "is gated"),
        ("RepositoryNotFoundError", "no such model"),
        ("LocalEntryNotFoundError", "downloading it failed"),
    ],
)
def test_hub_failures_are_explained(monkeypatch, kind, advice):
    def download(*_, **__):
        error = getattr(huggingface_hub.errors, kind)
        raise error.__new__(error)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(InputError, match=advice):
        Checkpoint("someone/model")
