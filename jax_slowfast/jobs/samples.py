"""Under the setting `n`, each input row stands for n rows, which differ in their draws."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jax_slowfast.config.settings import Settings
from jax_slowfast.engine.request import samples_of
from jax_slowfast.jobs.inputs import InputRow


@dataclass(frozen=True)
class Samples:
    """It can be iterated as often as `rows` can."""

    rows: Iterable[InputRow]
    settings: Settings

    def __iter__(self) -> Iterator[InputRow]:
        for request, extras in self.rows:
            yield from (InputRow(sample, extras) for sample in samples_of(request, self.settings))
