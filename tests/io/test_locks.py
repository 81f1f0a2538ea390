"""The second writer of an output is refused."""

import errno
import fcntl
import os
from pathlib import Path

import pytest
from support import REFERENCE

from jax_slowfast import bench, convert, evaluate, generate, tune
from jax_slowfast.errors import InputError
from jax_slowfast.io.files import OutputFile
from jax_slowfast.io.locks import lock_beside, locked


@pytest.mark.parametrize(
    ("command", "flags", "file"),
    [
        (generate, "--output out --overwrite", "out"),
        (generate, "--output link --resume", "out"),
        (generate, "--stats out", "out"),
        (bench, "--output out", "out"),
        (tune, "--tasks demo --output out", "out"),
        (evaluate, "--tasks demo --limit 1 --output .", "results.json"),
        (convert, f"{REFERENCE}/llada-tiny out", "out"),
    ],
    ids=["generate", "link", "stats", "bench", "tune", "evaluate", "convert"],
)
def test_a_second_run_is_refused_and_writes_nothing(
    tmp_path, monkeypatch, capsys, command, flags, file
):
    monkeypatch.chdir(tmp_path)
    Path("link").symlink_to("out")
    with locked(lock_beside(Path(file)), file):
        assert command.main(flags.split()) == 2
    assert "another run is writing" in capsys.readouterr().err
    assert list(Path().iterdir()) == [Path("link")]


def test_in_a_bucket_the_later_writer_yields(tmp_path, bucket):
    first, second = (OutputFile("gs://b/out", tmp_path) for _ in range(2))
    first.write("one")
    with pytest.raises(InputError, match="another run is writing"):
        second.write("two")
    first.write("one, and more")
    assert (bucket / "b/out").read_text() == "one, and more"


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_where_the_system_has_no_locks_one_run_still_writes_and_no_other(
    tmp_path, monkeypatch, code
):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    file = lock_beside(tmp_path / "out")
    with locked(file, "out"), pytest.raises(InputError, match="another run is writing out"):
        locked(file, "out").__enter__()
    assert list(tmp_path.iterdir()) == []
    assert convert.main([f"{REFERENCE}/llada-tiny", str(tmp_path), "--format=safetensors"]) == 0
    assert not list(tmp_path.glob(".*"))
