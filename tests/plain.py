"""The samplers and caches in plain sequential NumPy, one row at a time, in float64.

It shares no logic with the product, and is itself checked against every recorded trace.
"""

import math
from fractions import Fraction

import numpy as np
from scipy.special import erf, softmax

from jax_slowfast.checkpoint.tensors import parameters
from jax_slowfast.decoding.resolve import resolve


class Network:
    """A transformer with a store of keys, values and deltas for every layer and position."""

    def __init__(self, model):
        self.a = model.architecture
        self.w = {name: np.asarray(p[...], np.float64) for name, p in parameters(model).items()}
        self.store = {}

    def norm(self, name, x):
        if f"{name}.weight" not in self.w:
            return x
        x = x - x.mean(-1, keepdims=True) if self.a.norm == "layer" else x
        return (
            x / np.sqrt((x**2).mean(-1, keepdims=True) + self.a.norm_eps) * self.w[f"{name}.weight"]
        )

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"].T + self.w.get(f"{name}.bias", 0)

    def act(self, x):
        return (
            x * (1 + erf(x / 2**0.5)) / 2 if self.a.activation == "gelu" else x / (1 + np.exp(-x))
        )

    def rope(self, name, h, theta):
        size = self.a.head_size
        x = self.norm(f"{name}_norm", self.linear(name, h).reshape(len(h), -1, size))
        u, v = np.split(x, 2, -1)
        angle = np.arange(len(x))[:, None, None] * theta ** (-np.arange(0, size, 2) / size)
        return np.concatenate(
            [u * np.cos(angle) - v * np.sin(angle), v * np.cos(angle) + u * np.sin(angle)], -1
        )

    def __call__(self, tokens, visible, due, verified, picks):
        x = self.norm("embedding_norm", self.w["embedding"][tokens])
        for index, reach in enumerate(self.a.layers):
            name = f"layers.{index}"
            h = self.norm(f"{name}.attention_norm", x)
            assert reach.rope_scaling is None
            q, k = (self.rope(f"{name}.{part}", h, reach.rope_theta) for part in ("query", "key"))
            v = self.linear(f"{name}.value", h)
            keys, values, deltas = self.store.setdefault(index, (0 * k, 0 * v, 0 * x))
            fresh = due.copy()
            if len(verified):
                new, old = v[verified], values[verified]
                cosine = (
                    (new * old).sum(1) / np.linalg.norm(new, axis=1) / np.linalg.norm(old, axis=1)
                )
                order = np.argsort(np.where(cosine >= 0.9999, 1, cosine.round(12)), kind="stable")
                fresh[verified[order[:picks]]] = True
                values[verified] = new
            keys[fresh], values[fresh] = k[fresh], v[fresh]

            share = self.a.heads // self.a.kv_heads
            distance = abs(np.arange(len(x))[:, None] - np.arange(len(x)))
            scores = np.einsum("qhe,khe->hqk", q, keys.repeat(share, 1)) / self.a.head_size**0.5
            weights = softmax(
                np.where(visible & (distance <= (reach.window or math.inf)), scores, -1e30), -1
            )
            mixed = np.einsum("hqk,khe->qhe", weights, values.reshape(k.shape).repeat(share, 1))
            attention = self.linear(f"{name}.out", mixed.reshape(len(x), -1))
            h = self.norm(f"{name}.mlp_norm", x + attention)
            gated = self.act(self.linear(f"{name}.gate", h)) * self.linear(f"{name}.up", h)
            deltas[fresh] = (attention + self.linear(f"{name}.down", gated))[fresh]
            x = x + deltas
        x = self.norm("final_norm", x)
        if self.a.head_transform:
            x = self.norm("transform.norm", self.act(self.linear("transform.dense", x)))
        return x @ self.w.get("head.weight", self.w["embedding"]).T + self.w.get(
            "transform.bias", 0
        )


def script_network(model):
    table = np.asarray(model.table, np.float64)
    return lambda tokens, visible, *_: table[
        (tokens[visible] + 1).sum() % len(table), : len(tokens)
    ]


class Run:
    def __init__(self, make_network, conventions, prompt, suffix, options, draws):
        self.o, self.conventions, self.P, self.G = (
            options,
            conventions,
            len(prompt),
            options["gen_length"],
        )
        self.networks = [make_network(), make_network()]
        self.tokens = np.array([*prompt, *[conventions.mask_id] * self.G, *suffix])
        self.unmask_step, self.confidence = np.full(self.G, -1), np.zeros(self.G)
        self.views, self.recomputed = [], []
        self.draws, self.starts, self.revised, self.remasks = draws, {}, False, 0

    def masked(self, lo, hi):
        return [i for i in range(lo, hi) if self.unmask_step[i] < 0]

    def predict(self, lo, hi, view):
        """One pass in the block [lo, hi): the probabilities, and the predictions' own."""
        o, n = self.o, len(self.views)
        offset = np.arange(len(self.tokens)) - self.P
        given, in_view = (offset < 0) | (offset >= self.G), (offset >= 0) & (offset < view)
        starting, window = self.starts.setdefault(lo, n) == n, o.get("suffix_window")
        if window is not None:
            in_view &= (offset < hi + window) | (offset == self.G - 1)
            view = int(in_view.sum())
        due, verified, picks = given | in_view, [], 0
        if o["cache"] == "dllm":
            response_due = n % o["response_interval"] == 0 or (window is not None and starting)
            response_due |= self.revised
            due = (given & (n % o["prompt_interval"] == 0)) | (in_view & response_due)
            if not response_due and o["refresh_ratio"] > 0:
                verified, picks = np.flatnonzero(in_view), math.floor(view * o["refresh_ratio"])
        elif o["cache"] != "none" and not starting:
            due = in_view & (offset >= lo) & (offset < (self.G if o["cache"] == "prefix" else hi))
        elif o["cache"] == "rolling" and n:
            due = in_view & (offset >= lo - o["block_length"])
        logits = self.networks[0](self.tokens, given | in_view, due, verified, picks)
        if o["cfg_scale"]:
            blind = np.where(offset < 0, self.conventions.mask_id, self.tokens)
            unconditional = self.networks[1](blind, given | in_view, due, verified, picks)
            logits = logits + o["cfg_scale"] * (logits - unconditional)
        self.views.append(view)
        self.recomputed.append((int(due.sum()) + picks) * (2 if o["cfg_scale"] else 1))
        logits = logits[self.P - self.conventions.shifted :][: self.G]
        self.p = softmax(logits, -1)
        self.choices = np.where(np.arange(self.p.shape[1]) == self.conventions.mask_id, -1, self.p)
        # In float32, where all but certain ties with certain.
        rounded = softmax(logits.astype(np.float32), -1)
        confidence = rounded[np.arange(self.G), self.choices.argmax(1)]
        if o.get("confidence") == "margin":
            return confidence - np.sort(self.choices, 1)[:, -2]
        return np.exp(-self.entropies()) if o.get("confidence") == "entropy" else confidence

    def entropies(self):
        return -(self.p * np.log(self.p + 1e-10)).sum(1)

    def ready(self, candidates, scores):
        """Without those that must wait, since a better neighbour has the same token."""
        tokens = self.choices.argmax(1)

        def waits(i):
            twins = (j for j in (i - 1, i + 1) if j in candidates and tokens[j] == tokens[i])
            beaten = any((scores[j], -j) > (scores[i], -i) for j in twins)
            return beaten and tokens[i] not in self.conventions.end_ids

        return [i for i in candidates if not (self.o.get("defer_repeats") and waits(i))]

    def commit(self, candidates, scores, threshold, at_least):
        candidates = self.ready(candidates, scores)
        chosen = [i for i in candidates if threshold != "none" and scores[i] >= threshold]
        if len(chosen) < at_least:
            chosen = sorted(candidates, key=lambda i: -scores[i])[:at_least]
        for i in chosen:
            self.tokens[self.P + i] = self.choices[i].argmax()
            self.unmask_step[i], self.confidence[i] = len(self.views) - 1, self.choices[i].max()

    def threshold(self, lo, hi):
        while candidates := self.masked(lo, hi):
            self.commit(candidates, self.predict(lo, hi, self.G), self.o["threshold"], 1)

    def entropy(self, lo, hi):
        while candidates := self.masked(lo, hi):
            confidence = self.predict(lo, hi, self.G)
            entropy = -np.log(confidence) if "confidence" in self.o else self.entropies()
            candidates = self.ready(candidates, -entropy)
            rising = np.sort(entropy[candidates])
            count = (rising.cumsum() - rising <= self.o["entropy_bound"]).sum()
            self.commit(candidates, -entropy, "none", count)

    def fixed(self, lo, hi):
        m = hi - lo
        n = max(1, self.o["steps"] * m // self.G)
        t = np.linspace(1, 0.001, n + 1)
        for j in range(n):
            candidates = self.masked(lo, hi)
            count = m // n + (j < m % n)
            if self.o["schedule"] == "dream":
                count = (
                    len(candidates) if j == n - 1 else int(len(candidates) * (1 - t[j + 1] / t[j]))
                )
            if count:
                scores = self.predict(lo, hi, self.G)
                if self.o["confidence"] == "entropy":
                    scores = -self.entropies()
                self.commit(candidates, scores, "none", count)

    def remdm(self, lo, hi):
        """In the paper's terms, where time runs from 1 to 0."""
        T, eta = max(1, self.o["steps"] * (hi - lo) // self.G), self.o.get("remask_rate")
        kind, t_on, t_off, alpha_on = (
            self.o["remask_schedule"],
            Fraction(11, 20),
            Fraction(1, 20),
            0.9,
        )

        def alpha(t):
            if kind != "loop":
                return 1 - t
            if t > t_on:
                return alpha_on * (1 - t) / (1 - t_on)
            return alpha_on if t > t_off else 1 - (1 - alpha_on) * t / t_off

        for i in range(T, 0, -1):
            t, masked = Fraction(i, T), self.masked(lo, hi)
            written = [j for j in range(lo, hi) if j not in masked]
            a_t, a_s, u = alpha(t), alpha(Fraction(i - 1, T)), self.draws(len(self.views))
            sigma_max, sigma = min(1, (1 - a_s) / a_t) if a_t else 1, np.zeros(self.G)
            if kind == "conf" and written:
                sigma[written] = softmax(-self.confidence[written]) * sigma_max
            elif kind == "rescale":
                sigma[:] = eta * sigma_max
            elif kind == "cap" or (kind == "loop" and t_off < t <= t_on):
                sigma[:] = min(eta, sigma_max)
            count = sum(u[j] < (a_s - (1 - sigma[j]) * a_t) / (1 - a_t) for j in masked)
            self.commit(masked, self.predict(lo, hi, self.G), "none", count)
            again = np.array([j for j in written if u[j] < sigma[j]], int)
            self.tokens[self.P + again], self.unmask_step[again] = self.conventions.mask_id, -1
            self.revised, self.remasks = len(again) > 0, self.remasks + len(again)

    def slowfast(self, lo, hi):
        o, start = self.o, lo
        while self.masked(lo, hi):
            horizons, stable, end = [], False, start
            for _ in range(o["slow_steps"]):
                if not (candidates := self.masked(start, hi)):
                    break
                confidence = self.predict(lo, hi, self.G)
                if not stable:
                    ready = self.ready(candidates, confidence)
                    sure = [i for i in ready if confidence[i] >= o["min_confidence"]]
                    horizons = [*horizons, max(sure, default=start) + 1][-o["window"] :]
                    stable = len(horizons) == o["window"] and np.var(horizons) < o["max_variance"]
                    end = (round if o["rules"] == "dream" else math.floor)(np.mean(horizons))
                    end = horizons[-1] if stable and o["rules"] != "paper" else end
                self.commit(candidates, confidence, o["slow_threshold"], o["slow_tokens"])
                if stable and o["rules"] == "paper":
                    break
            view = self.G
            while candidates := self.masked(start, end):
                self.commit(
                    candidates, self.predict(lo, hi, view), o["high_confidence"], o["fast_tokens"]
                )
                view = end
            start = end


def generate(make_network, conventions, prompt, settings, suffix=(), draws=None):
    """A record in the form of a trace. `draws` gives a step's uniform number for each position."""
    options = resolve(settings, conventions).in_force()
    run = Run(make_network, conventions, prompt, suffix, options, draws)
    for lo in range(0, run.G, options["block_length"]):
        getattr(run, options["sampler"])(lo, min(lo + options["block_length"], run.G))
    return {
        "token_ids": run.tokens[run.P : run.P + run.G].tolist(),
        "unmask_step": run.unmask_step.tolist(),
        "confidence": run.confidence,
        "steps": len(run.views),
        "view": run.views,
        "fresh_rows": run.recomputed,
        "remasks": run.remasks,
    }
