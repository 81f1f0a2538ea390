"""A pass's arithmetic and bytes, and the order of timed runs."""

import jax
import pytest
from support import tiny

from jax_slowfast.benchmark.floor import Pass, Rates, weights_read
from jax_slowfast.benchmark.rounds import interleaved
from jax_slowfast.engine.devices.memory import total_bytes


@pytest.mark.parametrize("name", ["dream-tiny", "a2d-qwen3"])
def test_the_arithmetic_is_what_the_compiler_counts(name):
    model, _ = tiny(name)
    text = jax.make_jaxpr(type(model).__call__)(model, jax.numpy.zeros((1, 200), int))

    def products(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                (((inner,), _), _) = equation.params["dimension_numbers"]
                yield 2 * equation.outvars[0].aval.size * equation.invars[0].aval.shape[inner]
            elif "jaxpr" in equation.params:
                yield from products(equation.params["jaxpr"])

    assert Pass(200, 200, 200).operations(model.architecture) == sum(products(text))


def test_a_floor_counts_the_weights_that_a_pass_reads():
    model, _ = tiny("llada-tiny")
    weights = 4 * (176_576 - 200 * 64)
    assert Rates(2, 8).floors(model, 10) == {"arithmetic": 5, "bandwidth": weights / 8}
    assert min(vars(Rates.measure(model)).values()) > 0


def test_one_token_reads_its_own_experts_and_many_read_them_all():
    model, _ = tiny("gemma-tiny")
    sizes, whole = model.architecture, total_bytes(model)
    unchosen = len(sizes.layers) * (sizes.experts.count - sizes.experts.chosen)
    assert weights_read(model, 1) == whole - unchosen * 4 * 3 * sizes.width * sizes.experts.width
    assert weights_read(model, 256) == whole


def test_runs_take_turns():
    calls = []
    runs = {name: lambda number, name=name: calls.append(f"{name}{number}") for name in "ab"}
    assert [len(times) for times in interleaved(runs, 3).values()] == [3, 3]
    assert calls == ["a0", "b0", "b1", "a1", "a2", "b2"]
