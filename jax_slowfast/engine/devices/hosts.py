"""Many hosts. Host 0 distributes the requests and collects the results, and the others serve it.

They talk through `jax.distributed`'s key-value store, so they share no disk and no program.
JAX's public `multihost_utils` would not do: each of its exchanges is a program on every device of
every host, so all would wait while one compiles or finishes a call of the loop. A message through
the store waits for no other host.
"""

import dataclasses
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax

from jax_slowfast import __version__
from jax_slowfast.checkpoint.reader import Checkpoint
from jax_slowfast.config.registry import REGISTRIES
from jax_slowfast.config.settings import Settings, settings_from
from jax_slowfast.engine.generator import Generator
from jax_slowfast.engine.request import Continuation, Customised, Likelihood, Request, Result
from jax_slowfast.engine.usage import Usage
from jax_slowfast.errors import InputError, is_out_of_memory

SILENCE_SECONDS = 30
"""Once a host has been silent for this long, JAX ends all the others."""
POLL_SECONDS = 0.02
RESULT_TYPES = {"generate_many": Result, "score_many": Likelihood}
"""The generator's methods that hosts share, with what each gives."""
REQUEST_TYPES = {kind.__name__: kind for kind in (Request, Customised, Continuation)}
SET_UP = ("load_seconds", "compile_seconds")


class Hosts:
    """This process's place in the job, and its messages. Join before anything touches a device."""

    def __init__(self, coordinator: str | None, count: int | None, index: int | None) -> None:
        """With no coordinator, JAX asks the cluster, which on a cloud is its metadata server."""
        # No program spans hosts, so turn off the collectives and autotuning that wait for them.
        jax.config.update("jax_cpu_collectives_implementation", None)
        os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.getenv('XLA_FLAGS', '')}"
        # Otherwise JAX swallows SIGTERM, for a training loop to save itself.
        jax.config.update("jax_enable_preemption_service", False)
        try:
            jax.distributed.initialize(
                coordinator,
                count,
                index,
                local_device_ids=[] if _has_node_to_itself() else None,
                cluster_detection_method="deactivate" if coordinator else None,
                coordinator_bind_address=os.getenv("JAX_COORDINATOR_BIND_ADDRESS", coordinator),
                heartbeat_timeout_seconds=SILENCE_SECONDS,
                shutdown_timeout_seconds=4 * SILENCE_SECONDS,
            )
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"cannot join the other hosts ({error}): "
                "outside a known cluster, give --coordinator, --hosts and --host-index"
            ) from None
        # JAX has no public name for its store or for a host's id there, so both are read from its
        # private state. On a TPU slice, `jax.process_index()` is another number.
        from jax._src.distributed import global_state

        self._store: Any = global_state.client
        self.index, self.count = global_state.process_id, global_state.num_processes
        self._sent = itertools.count()
        jax.local_devices()  # Finding the devices waits for every host, so all do it now.

    @property
    def followers(self) -> range:
        return range(1, self.count)

    def send(self, host: int, /, **message: Any) -> None:
        key = f"slowfast/{host}/{self.index}-{next(self._sent):012}"
        self._store.key_value_set(key, json.dumps(message))

    def receive(self, *, wait: bool) -> list[dict[str, Any]]:
        """The messages that have come, each sender's in order."""
        while not (found := self._store.key_value_dir_get(f"slowfast/{self.index}/")) and wait:
            time.sleep(POLL_SECONDS)
        for key, _ in found:
            self._store.key_value_delete(key)
        return [json.loads(text) for _, text in sorted(found)]

    def dismiss(self, status: int) -> None:
        for host in self.followers:
            self.send(host, status=status)


class SharedUsage:
    """Adds the other hosts' usage to host 0's, over one share of work each."""

    def __init__(self, usage: Usage) -> None:
        self._usage, self._before = usage, dataclasses.replace(usage)
        self._latest: dict[int, Mapping[str, float]] = {}

    def add(self, reports: Mapping[int, Mapping[str, float]], waited: float) -> None:
        """Counts add up. Hosts set up side by side, so that time counts only if host 0 waited."""
        for host, report in reports.items():
            earlier, self._latest[host] = self._latest.get(host, {}), report
            for name in report.keys() - SET_UP:
                self._grow(name, report[name] - earlier.get(name, 0))
        for name in SET_UP:
            longest = max((report[name] for report in self._latest.values()), default=0)
            seconds = max(0, min(waited, longest - self._usage.since(self._before)[name]))
            self._grow(name, seconds)
            waited -= seconds

    def _grow(self, name: str, amount: float) -> None:
        setattr(self._usage, name, getattr(self._usage, name) + amount)


class Leader(Generator):
    """Host 0's generator, which answers with the help of all hosts."""

    def __init__(self, checkpoint: Checkpoint, hosts: Hosts, **options: Any) -> None:
        super().__init__(checkpoint, **options)
        self.hosts = hosts
        waiting, identity = set(hosts.followers), _identity(self)
        while waiting:
            for message in self._messages(wait=True):
                waiting.remove(message["host"])
                if message["identity"] != identity:
                    raise InputError(
                        f"host {message['host']} has another model, dtype, plugin or release"
                    )

    def generate_many(
        self,
        requests: Iterable[Any],
        settings: Settings,
        *,
        raw: bool = False,
        longest: int = 0,
    ) -> Iterator[Result]:
        self.resolve(settings)
        yield from self._distribute("generate_many", requests, settings, raw=raw, longest=longest)

    def score_many(
        self, requests: Iterable[Continuation], settings: Settings
    ) -> Iterator[Likelihood]:
        return self._distribute("score_many", requests, settings)

    def _distribute(
        self, method: str, requests: Iterable[Request], settings: Settings, **options: Any
    ) -> Iterator[Any]:
        hosts = self.hosts
        # The default id fixes a sequence's draws, so it must count over the whole input.
        numbered = ((n, dataclasses.replace(r, id=r.id_or(n))) for n, r in enumerate(requests))
        size = self.read_ahead * hosts.count
        while window := list(itertools.islice(numbered, size)):
            for host in hosts.followers:
                share = [(n, type(r).__name__, vars(r)) for n, r in window[host :: hosts.count]]
                hosts.send(
                    host, method=method, share=share, settings=vars(settings), options=options
                )
            local = window[:: hosts.count]
            pending, usage = len(window) - len(local), SharedUsage(self.usage)
            ours = _answer(getattr(super(), method), local, settings, options)
            while (result := next(ours, None)) or pending:
                began = time.perf_counter()
                messages = list(self._messages(wait=not result))
                usage.add({m["host"]: m["usage"] for m in messages}, time.perf_counter() - began)
                pending -= len(messages)
                theirs = [RESULT_TYPES[method](**message["result"]) for message in messages]
                yield from filter(None, [result, *theirs])

    def _messages(self, *, wait: bool) -> Iterator[dict[str, Any]]:
        for message in self.hosts.receive(wait=wait):
            if "error" in message:
                kind = MemoryError if message["out_of_memory"] else InputError
                raise kind(f"host {message['host']}: {message['error']}")
            yield message


def follow(hosts: Hosts, open_generator: Callable[[], Generator]) -> int:
    """Answers host 0's requests until it dismisses this host, and gives its exit status."""
    inbox: list[dict[str, Any]] = []
    try:
        generator = open_generator()
        hosts.send(0, host=hosts.index, identity=_identity(generator))
        while "status" not in (inbox := inbox or hosts.receive(wait=True))[-1]:
            order = inbox.pop(0)
            method = getattr(generator, order["method"])
            before = dataclasses.replace(generator.usage)
            share = [(n, REQUEST_TYPES[kind](**fields)) for n, kind, fields in order["share"]]
            settings = settings_from(**order["settings"])
            for result in _answer(method, share, settings, order["options"]):
                usage = generator.usage.since(before)
                hosts.send(0, host=hosts.index, result=vars(result), usage=usage)
                inbox += hosts.receive(wait=False)
                if inbox and "status" in inbox[-1]:
                    break
    except Exception as error:
        exhausted = is_out_of_memory(error)
        hosts.send(0, host=hosts.index, error=str(error), out_of_memory=exhausted)
        if not (exhausted or isinstance(error, InputError)):
            raise
        while not inbox or "status" not in inbox[-1]:
            inbox = hosts.receive(wait=True)
    return inbox[-1]["status"]


def _answer(
    method: Callable[..., Iterator[Result]],
    share: list[tuple[int, Request]],
    settings: Settings,
    options: dict[str, Any],
) -> Iterator[Result]:
    """A share's results, each under its index in the whole input."""
    for result in method([request for _, request in share], settings, **options):
        yield dataclasses.replace(result, index=share[result.index][0])


def _identity(generator: Generator) -> list[Any]:
    model = generator.checkpoint.fingerprint(), generator.dtype, generator.context_length
    return [*model, [registry.digests for registry in REGISTRIES], __version__]


def _has_node_to_itself() -> bool:
    """Under Slurm or MPI, JAX gives a process one GPU, unless it is told to take them all."""
    if "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return False
    if tasks := os.getenv("SLURM_NTASKS"):
        return tasks == os.getenv("SLURM_STEP_NUM_NODES")
    return os.getenv("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"
