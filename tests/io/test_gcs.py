"""gs:// paths, against the `bucket` fixture's mock."""

import json
import shutil

import pytest
from support import REFERENCE, TRACES

from jax_slowfast import convert, generate
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.errors import InputError
from jax_slowfast.io import gcs

RUN = ["--gen-length", "64", "--batch-size", "2", "--mesh", "data=1", "--model", "gs://b/model"]
RUN += ["--sampler", "slowfast"]
RUN += ["--input", "gs://b/in.jsonl", "--output", "gs://b/out.jsonl", "--stats", "gs://b/s.json"]


@pytest.fixture(autouse=True)
def files(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    shutil.copytree(REFERENCE / "llada-tiny", bucket / "b/published")
    rows = (json.dumps({"prompt_ids": trace["prompt_ids"]}) for trace in TRACES[:3])
    (bucket / "b/in.jsonl").write_text("\n".join(rows))


def test_convert_generate_and_resume_in_a_bucket(bucket):
    assert convert.main(["gs://b/published", "gs://b/model"]) == 0
    assert convert.main(["gs://b/published", "gs://b/model"]) == 2
    assert generate.main(RUN) == 0
    output = bucket / "b/out.jsonl"
    whole = output.read_text()
    for row, trace in zip(map(json.loads, whole.splitlines()), TRACES[:3], strict=True):
        assert row["token_ids"] == trace["token_ids"][: row["tokens"]]

    output.write_text(whole.splitlines(keepends=True)[1])
    assert generate.main(RUN) == 2
    assert generate.main([*RUN, "--resume"]) == 0
    assert output.read_text() == whole
    assert json.loads((bucket / "b/s.json").read_text())["rows"] == 2
    names = {path.name for path in (bucket / "b").iterdir()}
    assert names == {"published", "model", "in.jsonl", "out.jsonl", "s.json"}


def test_a_changed_checkpoint_is_fetched_again(bucket):
    assert Checkpoint("gs://b/published").family.rules == "llada"
    shutil.copytree(REFERENCE / "dream-tiny", bucket / "b/published", dirs_exist_ok=True)
    assert Checkpoint("gs://b/published").family.rules == "dream"


def test_an_upload_that_fails_leaves_no_checkpoint_and_can_be_repeated(monkeypatch):
    upload = gcs.upload

    def failing(local, name):
        if name.endswith("tokenizer.json"):
            raise InputError("the network is down")
        upload(local, name)

    with monkeypatch.context() as patch:
        patch.setattr(gcs, "upload", failing)
        assert convert.main(["gs://b/published", "gs://b/model"]) == 2
    with pytest.raises(InputError, match=r"no config\.json|holds no files"):
        Checkpoint("gs://b/model")
    assert convert.main(["gs://b/published", "gs://b/model"]) == 0
    assert Checkpoint("gs://b/model").fingerprint() == Checkpoint("gs://b/published").fingerprint()


def test_what_is_absent_is_named(capsys):
    assert generate.main(RUN) == 2
    assert "gs://b/model holds no files" in capsys.readouterr().err
    assert generate.main([*RUN, "--input", "gs://b/absent.jsonl"]) == 2
    assert "gs://b/absent.jsonl" in capsys.readouterr().err
