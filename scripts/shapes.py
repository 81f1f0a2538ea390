"""The sizes of the models that the scripts measure."""

from jax_slowfast.models.architecture import Architecture, LayerSpec

SHAPES = {
    "llada-8b": Architecture(
        vocab_size=126464,
        width=4096,
        mlp_width=12288,
        heads=32,
        kv_heads=32,
        layers=(LayerSpec(5e5),) * 32,
        norm_eps=1e-5,
    ),
    "dream-7b": Architecture(
        vocab_size=152064,
        width=3584,
        mlp_width=18944,
        heads=28,
        kv_heads=4,
        layers=(LayerSpec(1e6),) * 28,
        norm_eps=1e-6,
        qkv_bias=True,
        rope_in_float32=False,
    ),
    "3m": Architecture(
        vocab_size=1024,
        width=256,
        mlp_width=512,
        heads=4,
        kv_heads=4,
        layers=(LayerSpec(5e5),) * 4,
        norm_eps=1e-5,
    ),
    "100m": Architecture(
        vocab_size=8192,
        width=1024,
        mlp_width=3072,
        heads=8,
        kv_heads=8,
        layers=(LayerSpec(5e5),) * 6,
        norm_eps=1e-5,
    ),
}
