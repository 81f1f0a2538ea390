"""JAX's compilation cache, where it is damaged, unsafe, or closed to a host."""

import logging
import os
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from support import on_devices

from jax_slowfast.engine.devices import program_cache
from jax_slowfast.engine.devices.replicas import Replicas


@pytest.fixture
def folder(tmp_path):
    """An empty cache that takes every program."""

    def update(options):
        for name, value in options.items():
            jax.config.update(name, value)
        program_cache.compilation_cache.reset_cache()

    options = {"jax_compilation_cache_dir": str(tmp_path)}
    options["jax_persistent_cache_min_compile_time_secs"] = 0
    before = {name: getattr(jax.config, name) for name in options}
    update(options)
    yield tmp_path
    update(before)


def check_a_new_program(models, factor=2):
    """A new function each time, so that JAX does not have it in memory."""

    def scaled(model):
        return factor * model.embedding[...]

    replicas = Replicas(*models)
    traces = {replica: partial(jax.jit(scaled).trace, replica.model) for replica in replicas}
    for model, program in zip(models, replicas.compile("a test", traces), strict=True):
        np.testing.assert_array_equal(program(model), factor * np.asarray(model.embedding[...]))


@pytest.mark.filterwarnings("error")
def test_a_damaged_program_is_replaced(folder, caplog):
    caplog.set_level(logging.INFO, "jax_slowfast")
    models = on_devices("llada-tiny", "data=1")
    check_a_new_program(models)
    (entry,) = folder.glob("*scaled*-cache")
    entry.write_bytes(entry.read_bytes()[:20])
    check_a_new_program(models)
    assert len(entry.read_bytes()) > 20
    check_a_new_program(models)
    assert caplog.text.count("was damaged") == 1
    assert not jax.config.jax_raise_persistent_cache_errors


@pytest.mark.parametrize("mesh", ["data=2", "data=2,model=2"])
def test_the_other_hosts_keep_their_programs_too(folder, monkeypatch, mesh):
    models = on_devices("llada-tiny", mesh)
    check_a_new_program(models)  # As host 0, on a disk that they share.
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1000)  # So JAX writes no more.
    check_a_new_program(models)
    entry, _ = folder.glob("*-host")
    entry.write_bytes(entry.read_bytes()[:20])
    check_a_new_program(models)
    check_a_new_program(models, factor=3)
    monkeypatch.delattr(jax.stages.Lowered, "compile")
    check_a_new_program(models)


@pytest.mark.parametrize(
    ("platform", "ids", "stays_on"),
    [
        ("tpu", [[0, 1, 2, 3]], True),
        ("tpu", [[0, 1], [2, 3]], False),
        ("tpu", [[4, 5]], False),
        ("gpu", [[0], [1]], True),
    ],
)
def test_it_is_off_where_a_replica_leaves_out_a_tpus_chip_0(platform, ids, stays_on):
    chips = ([SimpleNamespace(platform=platform, id=n) for n in each] for each in ids)
    try:
        program_cache.avoid_cached_programs_off_chip_0(
            [SimpleNamespace(devices=np.array(each)) for each in chips]
        )
        assert jax.config.jax_enable_compilation_cache == stays_on
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
        program_cache.compilation_cache.reset_cache()


@pytest.mark.parametrize("is_ours", [True, False])
def test_our_own_folder_keeps_only_the_programs_read_last(folder, monkeypatch, is_ours):
    monkeypatch.setattr(program_cache, "CACHE_BYTES", 250)
    monkeypatch.setattr(program_cache, "cache_folder", lambda name: folder if is_ours else None)
    for name, read_at in {"a": 30, "b": 10, "c": 20}.items():
        (folder / name).write_bytes(bytes(100))
        os.utime(folder / name, (read_at, 0))
    check_a_new_program(on_devices("llada-tiny", "data=1"))
    assert sorted(path.name for path in folder.glob("?")) == list("ac" if is_ours else "abc")
