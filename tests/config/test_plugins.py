"""A sampler and a processor of the user's, in every command."""

import json
from pathlib import Path

import pytest
from evaluating import read_rows, results
from support import resolved

import jax_slowfast as sf
from jax_slowfast import bench, generate, tune
from jax_slowfast.benchmark.floor import Rates
from jax_slowfast.cli.generate import SAMPLE_QUESTION
from jax_slowfast.config.plugins import load_plugin

PLUGIN = """
import jax.numpy as jnp
import jax_slowfast as sf
from slant import SLANT


@sf.register("leftmost")
class Leftmost(sf.Sampler):
    count: int = sf.setting(2, sf.Values(int, 1, 64), "100% of a step's tokens", search=(2, 4))
    threshold: float = sf.setting(1.0, sf.Values(float, 0, 1), "shared with a built-in sampler")

    def score(self, distribution, key):
        return SLANT * distribution.position.astype(float)

    def select(self, memory, block, scores):
        return sf.surest(scores, self.count), memory


@sf.register("avoid")
class Avoid(sf.LogitsProcessor):
    avoided: int = sf.setting(5, sf.Values(int), "a token")

    def __call__(self, logits, position, canvas):
        return logits.at[self.avoided].set(-jnp.inf)
"""
DEMO = ["--plugin", "mine.py", "--gen-length", "48", "--mesh", "data=1"]


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch, registries):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(PLUGIN)
    Path("slant.py").write_text("SLANT = -1\n")


def test_it_runs_from_flags_and_configs_and_the_fingerprint_covers_its_code(capsys):
    before, old = resolved().in_force(), sf.Settings(sampler="threshold", threshold=0.5)
    flags = [*DEMO, "--output", "out", "--resume"]
    assert generate.main([*flags, "--sampler", "leftmost", "--count", "3", "--stats", "stats"]) == 0
    assert read_rows("out")[0]["unmask_step"][:7] == [0, 0, 0, 1, 1, 1, 2]
    settings = json.loads(Path("stats").read_text())["settings"]
    assert (settings["count"], settings["threshold"]) == (3, 1)
    assert resolved().in_force() == before
    assert old.override({"sampler": "leftmost"}).threshold is None
    assert old.override({}) == old
    assert sf.Settings(sampler="leftmost", count=2) != sf.Settings(sampler="leftmost", count=3)

    Path("config.json").write_text(json.dumps(settings))
    assert generate.main([*flags, "--config", "config.json"]) == 0
    assert "already holds the answer" in capsys.readouterr().err
    for name in ("slant.py", "mine.py"):
        Path(name).write_text((text := Path(name).read_text()) + "CHANGED = 1\n")
        assert generate.main([*flags, "--config", "config.json"]) == 2
        assert "another choice of settings or plugin" in capsys.readouterr().err
        Path(name).write_text(text)


def test_the_fingerprint_covers_a_factorys_caller_and_a_packages_parts():
    files = {
        "kit/__init__.py": "",
        "kit/parts/sizes.py": "SIZE = 1",
        "kit/make.py": "import jax_slowfast as sf\nfrom .parts import sizes\n"
        "def make(n):\n  class Made(sf.Sampler): pass\n  return Made",
        "caller.py": "import jax_slowfast as sf, kit.make\nsf.register('made')(kit.make.make(1))",
    }
    Path("kit/parts").mkdir(parents=True)
    for name, text in files.items():
        Path(name).write_text(text)
    found = []
    for name in ("unrelated.py", "caller.py", "kit/parts/sizes.py", "slant.py"):
        Path(name).write_text(files.get(name, "") + "\nCHANGED = 1")
        load_plugin("caller.py")
        found += resolved(sampler="made").plugins.values()
    assert len(set(found)) == 3 and found[2] == found[3]


def test_help_lists_its_flags(capsys):
    with pytest.raises(SystemExit):
        generate.main(["--help", "--plugin", "mine.py"])
    shown = capsys.readouterr().out
    assert "100% of a step's tokens" in shown and "with --processor avoid" in shown


@pytest.mark.slow
def test_it_runs_in_the_other_commands(monkeypatch):
    from lm_eval.api.instance import Instance

    from jax_slowfast.harness import SlowFastLM

    own = [*DEMO, "--sampler", "leftmost", "--processor", "avoid", "--batch-size", "2"]
    figures = results(Path("runs"), *own, "--tasks", "demo", "--limit", 4)["tasks"]["demo"]
    assert (figures["settings"]["avoided"], figures["score"]) == (5, 1)
    assert 1.9 < figures["tokens_per_step"] <= 2

    monkeypatch.setattr(Rates, "measure", lambda model: Rates(1e9, 1e15))
    timing = ["--config", "slowfast", "--limit", "2", "--rounds", "1", "--output", "b.json"]
    assert bench.main(own + timing) == 0
    assert json.loads(Path("b.json").read_text())["configs"]["slowfast"]["settings"]["count"] == 2

    search = ["--tasks", "demo", "--limit", "9", "--trials", "2", "--max-loss", "50"]
    assert tune.main([*own, *search, "--cache", "none", "--output", "t.json"]) == 0
    candidates = json.loads(Path("t.search.json").read_text())["candidates"]
    assert all(each["point"]["count"] in (2, 4) for each in candidates) and candidates

    model = SlowFastLM(plugin="mine", sampler="leftmost", count=4, gen_length=48, mesh="data=1")
    asked = Instance("generate_until", {}, (f"Question: {SAMPLE_QUESTION}\nAnswer:", {}), 0)
    assert model.generate_until([asked])[0].endswith("#### 9")
    assert len(model.get_model_info()["plugins"]) == 1


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("import jax.numpy", "import absent", "ModuleNotFoundError: No module named 'absent'"),
        ("return SLANT", "return return", "SyntaxError: invalid syntax (mine.py, line 13)"),
        ("import jax.numpy as jnp", "raise SystemExit", "SystemExit"),
        ('"leftmost")', '"fixed")', "already a sampler named fixed"),
        ("count:", "seed:", "the name seed is taken"),
        ("count:", "output:", "--output is taken"),
        ("Values(float, 0, 1)", "Values(float)", "needs the same Values"),
        ("setting(2,", "setting(0,", "default"),
        (
            "sf.surest(scores, self.count)",
            "scores.argmax()",
            "select (mine.py, line 15) must give a pair",
        ),
        ("self.count), memory", "self.count)", "select (mine.py, line 15) must give a pair"),
        ("self.count)", "self.cuont)", "sampler leftmost: AttributeError"),
        ("self.count), memory", "1 if self.count else 2), memory", "(mine.py, line 16)"),
    ],
)
def test_a_faulty_plugin_is_named_before_the_weights_load(old, new, cause, capsys, monkeypatch):
    monkeypatch.delattr("jax_slowfast.checkpoint.reader.Checkpoint.load")
    Path("mine.py").write_text(PLUGIN.replace(old, new))
    assert generate.main([*DEMO, "--sampler", "leftmost"]) == 2
    assert cause in capsys.readouterr().err


def test_only_the_flag_imports_code(capsys):
    Path("mine.py").write_text("open('imported', 'w').close()")
    Path("plugin.json").write_text('{"plugin": "mine.py"}')
    Path("sampler.json").write_text('{"sampler": "mine", "count": 3}')
    for flags, cause in [
        (["--config", "plugin.json"], "unknown setting 'plugin'"),
        (["--config", "sampler.json"], "a name that --plugin registers"),
        (["--prompt", "--plugin=mine.py"], "expected one argument"),
        (["--plugin", "absent.py"], "neither a file nor a module"),
        (["--plugin", "absent"], "No module named 'absent'"),
    ]:
        assert generate.main(flags) == 2
        assert cause in capsys.readouterr().err
    assert not Path("imported").exists()
