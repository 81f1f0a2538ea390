"""JAX's compilation cache, where it is damaged or unsafe."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jax_slowfast.engine.devices import program_cache

COMPILE = """
from jax_slowfast.cli.runtime import jax, prepare_jax
prepare_jax()
jax.jit(lambda x: x + 1)(1.0)
"""


@pytest.mark.slow
def test_a_damaged_program_is_replaced(tmp_path):
    def run():
        changes = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        changes["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        return subprocess.run(
            [sys.executable, "-c", COMPILE],
            env=os.environ | changes,
            cwd=Path(__file__).parents[2],
            capture_output=True,
            check=True,
        )

    run()
    (entry,) = tmp_path.glob("*lambda*-cache")
    entry.write_bytes(entry.read_bytes()[:20])
    assert b"Error reading" not in run().stderr
    assert len(entry.read_bytes()) > 20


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
