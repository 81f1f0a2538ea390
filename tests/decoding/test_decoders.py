"""A way of decoding that the loop has never met runs with no change to the loop."""

import jax
import jax.numpy as jnp
import numpy as np
from support import SCRIPT

import jax_slowfast as sf
from jax_slowfast.decoding.decoders.bidirectional import Bidirectional
from jax_slowfast.decoding.policies import Changes
from jax_slowfast.samplers.base import key_at

VOCABULARY, WORDS = 64, np.arange(10, 18)


class Denoising(Bidirectional):
    """Has no masks. It starts from random tokens, draws anew those that it does not accept, and
    leaves a block once its predictions are those of the step before, which it carries along.
    """

    def begin(self, recipe, canvas):
        return canvas, jnp.full(canvas.gen_length, -1)

    def noise(self, recipe, key, step):
        return jax.random.randint(key_at(key, step, 0), recipe.gen_length, 20, VOCABULARY)

    def changes(self, recipe, sequence, block, candidates, predictions):
        is_stable = (predictions.tokens == sequence.decoding).all(where=candidates)
        accepted = candidates & (predictions.confidence > 0.5)
        changes = Changes.committing(accepted, sequence.memory, block.phase)
        return changes._replace(remask=candidates & ~accepted, stay=~is_stable)

    def advance(self, recipe, before, after, block, predictions):
        return predictions.tokens


class Everything(sf.RevisingSampler):
    predicts_written = True


def counting(_, tokens, visible):
    """Sure of a word only where the one before it stands."""
    before = jnp.roll(tokens, 1, 1)
    follows = jax.nn.one_hot(before + 1, VOCABULARY)
    return jnp.where((before < 20)[..., None], 20 * follows, 0)


def test_a_decoder_without_masks_that_carries_a_signal():
    recipe = sf.Recipe.build(sf.Settings(gen_length=8, block_length=4), SCRIPT)
    recipe = recipe.replace(decoder=Denoising(), sampler=Everything(extra_steps=8))
    state, step = sf.init(recipe, sf.lay_out([[9]], 8, SCRIPT.mask_id)), jax.jit(sf.step)
    canvases = [state.response[0]]
    while state.running.any() and len(canvases) < 20:
        state, _ = step(sf.JaxModel(counting), recipe, state)
        canvases.append(state.response[0])
    assert canvases[-1].tolist() == WORDS.tolist()
    assert SCRIPT.mask_id not in np.array(canvases)
    assert canvases[1][1:4].tolist() != canvases[0][1:4].tolist()
    # Four steps settle a block, and a fifth finds that nothing has moved.
    assert state.final_step[0].tolist() == [4] * 4 + [9] * 4
