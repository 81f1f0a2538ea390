import gc
import logging
import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest

# Set before JAX loads. The tests' models are tiny, so compiling costs more than running.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0" + (
    " --xla_cpu_use_fusion_emitters=false" if version("jaxlib").startswith("0.10.") else ""
)
os.environ["JAX_NUMPY_DTYPE_PROMOTION"] = "strict"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.5"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["EPATH_USE_TF"] = "false"
gc.set_threshold(100_000)  # Tracing makes many objects, and little garbage.

REFERENCE = Path(__file__).parent / "reference"


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, default=1, metavar="N", help="run only every Nth test")


def pytest_collection_modifyitems(config, items):
    items[:] = items[:: config.getoption("--sample")]


@pytest.fixture(scope="session", autouse=True)
def program_cache(tmp_path_factory, worker_id):
    """One folder of compiled programs for all workers and subprocesses, and not the user's own."""
    import jax

    base = tmp_path_factory.getbasetemp()
    own = (base if worker_id == "master" else base.parent) / "programs"
    folder = os.environ.get("SLOWFAST_TEST_PROGRAMS", str(own))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    jax.config.update("jax_compilation_cache_dir", folder)


@pytest.fixture(autouse=True)
def room_for_programs():
    """The loop does this itself, but tests also compile hundreds of kernels and losses.

    It is done a little sooner, so that no test that counts programs meets it.
    """
    from jax_slowfast.io import process

    with mock.patch.object(process, "SHARE", 0.65):
        process.make_room_for_a_program()


@pytest.fixture(autouse=True)
def bucket(tmp_path_factory, monkeypatch):
    """A folder that stands in for gs://, in every test, so that none can reach the real thing."""
    import fsspec
    from etils.epath import backend
    from fsspec.implementations.dirfs import DirFileSystem

    root = tmp_path_factory.mktemp("bucket")

    class Bucket(DirFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("gs://")

    local = Bucket(str(root), fsspec.filesystem("file", auto_mkdir=True))
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda name: local)
    return root


@pytest.fixture(autouse=True)
def no_notice_of_compiling(monkeypatch):
    """Whether it comes depends on the clock."""
    monkeypatch.setattr("jax_slowfast.engine.devices.replicas.QUIET_SECONDS", None)


@pytest.fixture(autouse=True)
def the_librarys_log():
    """A command that an earlier test ran has turned it into notices, which `caplog` may not see."""
    log = logging.getLogger("jax_slowfast")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture
def default_promotion():
    """For code that is written as a user would write it, such as the manual's."""
    import jax

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def registries(monkeypatch):
    """Forgets what a test registers."""
    from jax_slowfast.config import registry

    monkeypatch.setattr(sys, "path", list(sys.path))
    for rules in registry.REGISTRIES:
        monkeypatch.setattr(rules, "classes", dict(rules.classes))
        monkeypatch.setattr(rules, "digests", {})
    with mock.patch.dict(registry.OPTIONS):
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder that holds `published/` and `data/`, which may not be redistributed."""
    folder = os.environ.get("SLOWFAST_TEST_FILES")
    if folder is None:
        pytest.skip("SLOWFAST_TEST_FILES does not name the published files and benchmark data")
    return Path(folder)


@pytest.fixture
def llada_copy(tmp_path):
    return Path(shutil.copytree(REFERENCE / "llada-tiny", tmp_path / "llada"))


@pytest.fixture
def dream_copy(tmp_path):
    return Path(shutil.copytree(REFERENCE / "dream-tiny", tmp_path / "dream"))
