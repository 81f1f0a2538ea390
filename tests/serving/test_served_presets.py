"""What a server chooses to compile, within its memory."""

import pytest
from support import generator

import jax_slowfast as sf
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.engine.devices import memory
from jax_slowfast.engine.generator import Generator
from jax_slowfast.serving import presets


def test_the_prompt_limit_and_the_extra_presets_give_way_to_memory(monkeypatch):
    demo, causal = Generator(Checkpoint("demo"), mesh="data=1"), generator("nemotron-tiny")
    chosen = presets.served_settings(demo, [], {"gen_length": 48})
    extras, needed = presets.extra_settings(demo, chosen["default"]), [*chosen.values()]
    assert {k: v.gen_length for k, v in extras.items()} == {"balanced": 48, "fast": 48}
    assert presets.extra_settings(causal, causal.resolve(sf.Settings())) == {}

    def served():
        limit = presets.prompt_limit(demo, needed, None)
        return limit, presets.batch_sizes(demo, chosen, extras, limit)

    assert served() == (demo.context_length - 1, {"default": 8, "balanced": 8, "fast": 8})
    for limit, slots in [(3072, 4), (1024, 3), (64, 1)]:
        room = demo.plan.weight_bytes + demo.batch_bytes(needed, limit, slots)
        monkeypatch.setattr(memory, "_capacity", lambda *_, room=room: room)
        demo = Generator(demo.checkpoint, mesh="data=1")
        assert served() == (limit, {"default": slots})
    with pytest.raises(sf.InputError, match="smaller --max-prompt-tokens"):
        presets.batch_sizes(demo, chosen, extras, 2048)


def test_prompts_beyond_the_useful_length_take_only_spare_memory(monkeypatch):
    def model():
        return Generator(Checkpoint("demo"), mesh="data=1", context_length=2**17)

    needed = [model().resolve(sf.Settings(gen_length=48))]
    for width, slots, share, limit in [(20_480, 8, 0.5, 20_480), (8192, 5, 1, 8192)]:
        room = model().plan.weight_bytes + model().batch_bytes(needed, width, slots) / share
        monkeypatch.setattr(memory, "_capacity", lambda *_, room=int(room): room)
        assert presets.prompt_limit(model(), needed, None) == limit
