"""How near this process is to Linux's limit on memory maps.

On a CPU, a compiled loop takes hundreds of them, and XLA aborts when there are no more.
"""

import gc
from pathlib import Path

import jax

MAPS, MAP_LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
MOST_MAPS = 65_530
"""The usual limit. Where it is higher, this still bounds the programs' memory."""
SHARE = 0.75


def maps_are_scarce() -> bool:
    if not (MAPS.exists() and MAP_LIMIT.exists()):
        return False
    return MAPS.read_bytes().count(b"\n") > SHARE * min(MOST_MAPS, int(MAP_LIMIT.read_text()))


def make_room_for_a_program() -> None:
    """JAX keeps every program that a `jit` has compiled, and can only let go of them all."""
    if maps_are_scarce():
        jax.clear_caches()
        gc.collect()
