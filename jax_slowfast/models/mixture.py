"""A mixture of experts in place of a layer's MLP: a router gives each token a few small ones."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jax_slowfast.models.architecture import Architecture
from jax_slowfast.models.hardware import Hardware
from jax_slowfast.models.kernels.experts import Routes, mix
from jax_slowfast.models.modules import Linear, Mlp, Norm
from jax_slowfast.models.products import precision_for


class Mixture(nnx.Module):
    def __init__(self, architecture: Architecture, rngs: nnx.Rngs, hardware: Hardware) -> None:
        assert architecture.experts
        self.sizes = sizes = architecture.experts
        self.hardware = hardware
        self.router = Linear(architecture.width, sizes.count, rngs)
        self.router_bias = nnx.Param(jnp.zeros(sizes.count)) if sizes.biased else None
        """It only picks, and is float32 in any dtype, since rounding it would pick others."""
        self.experts = Mlp(architecture, sizes.width, rngs, experts=sizes.count)
        self.shared = Mlp(architecture, sizes.shared_width, rngs) if sizes.shared_width else None

    def __call__(
        self, h: Float[Array, "*T D"], real: Bool[Array, "*T"] | None = None
    ) -> Float[Array, "*T D"]:
        """A token that is not `real` goes to no expert, and so costs nothing there."""
        mixed = self._mix(h, self.route(h.reshape(-1, h.shape[-1])), real)
        return mixed if self.shared is None else mixed + self.shared(h)

    def _mix(
        self, h: Float[Array, "*T D"], routes: Routes, real: Bool[Array, "*T"] | None
    ) -> Float[Array, "*T D"]:
        chosen, weights = routes
        if real is not None:
            chosen = jnp.where(real.reshape(-1, 1), chosen, self.sizes.count)
        tokens = h.reshape(-1, h.shape[-1])
        return mix(self.hardware, self.experts, tokens, Routes(chosen, weights)).reshape(h.shape)

    @jax.named_scope("router")
    def route(self, h: Float[Array, "T D"]) -> Routes:
        sizes, exactly = self.sizes, precision_for(jnp.float32)
        h, weight = h.astype(jnp.float32), self.router.matrix.widened(jnp.float32)
        logits = jnp.einsum("td,xd->tx", h, weight, precision=exactly)
        scores = jax.nn.sigmoid(logits) if sizes.scoring == "sigmoid" else jax.nn.softmax(logits)
        merits = scores if self.router_bias is None else scores + self.router_bias[...][None]
        if sizes.chosen_groups < sizes.groups:
            groups = merits.reshape(len(h), sizes.groups, -1)
            best = jax.lax.top_k(jax.lax.top_k(groups, 2)[0].sum(2), sizes.chosen_groups)[1]
            kept = (best[:, None, :] == jnp.arange(sizes.groups)[None, :, None]).any(
                2, keepdims=True
            )
            merits = jnp.where(kept, groups, -jnp.inf).reshape(merits.shape)
        chosen = jax.lax.top_k(merits, sizes.chosen)[1]
        weights = jnp.take_along_axis(scores, chosen, 1)
        if sizes.renormalised:
            weights /= weights.sum(1, keepdims=True) + 1e-20
        return Routes(chosen, weights * sizes.scale)


class NormedMixture(Mixture):
    """Gemma's, whose router, experts and shared MLP each norm the residual for themselves."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs, hardware: Hardware) -> None:
        super().__init__(architecture, rngs, hardware)
        self.router_norm = Norm(architecture)
        self.expert_factors = nnx.Param(jnp.ones(self.sizes.count))
        self.experts_norm, self.experts_out_norm = Norm(architecture), Norm(architecture)
        self.shared_norm, self.shared_out_norm = Norm(architecture), Norm(architecture)
        self.out_norm = Norm(architecture)

    def __call__(
        self, h: Float[Array, "*T D"], real: Bool[Array, "*T"] | None = None
    ) -> Float[Array, "*T D"]:
        assert self.shared
        width = h.shape[-1]
        chosen, weights = self.route(self.router_norm(h).reshape(-1, width) * width**-0.5)
        routes = Routes(chosen, weights * self.expert_factors[...].astype(jnp.float32)[chosen])
        mixed = self.experts_out_norm(self._mix(self.experts_norm(h), routes, real))
        return self.out_norm(self.shared_out_norm(self.shared(self.shared_norm(h))) + mixed)
