"""What a server chooses to compile, within its memory."""

import pytest
from support import generator

import jax_slowfast as sf
from jax_slowfast.serving import presets


def test_the_prompt_limit_and_the_extra_presets_give_way_to_memory(monkeypatch):
    demo, causal = generator("demo", batch_size=None), generator("nemotron-tiny")
    chosen = presets.chosen_settings(demo, [], {"gen_length": 48})
    extras, needed = presets.extra_settings(demo, chosen["default"]), [*chosen.values()]
    assert {name: each.gen_length for name, each in extras.items()} == {"balanced": 48, "fast": 48}
    assert presets.extra_settings(causal, causal.checkpoint.default_settings) == {}

    def served():
        limit = presets.prompt_limit(demo, needed, None)
        return limit, {k: v.slots for k, v in presets.sized(demo, chosen, extras, limit).items()}

    assert served() == (2048, {"default": 8, "balanced": 8, "fast": 8})
    for limit, slots in [(1024, 8), (1024, 3), (64, 1)]:
        room = presets._bytes(demo, needed, limit, slots)
        monkeypatch.setattr(presets, "_room", lambda _, room=room: room)
        assert served() == (limit, {"default": slots})
    with pytest.raises(sf.InputError, match="smaller --max-prompt-tokens"):
        presets.sized(demo, chosen, extras, 2048)
