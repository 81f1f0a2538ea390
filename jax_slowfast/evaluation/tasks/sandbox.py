"""Runs a model-written program in a process of its own, within limits.

This guards against accidents. It is no defence against code that means harm.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

SECONDS = 10
MEMORY_BYTES = 2 * 2**30
OUTPUT_BYTES = 2**20
"""For what it prints, and for each file that it writes."""

# The process limits itself, since a fork that runs Python is unsafe beside JAX's threads.
# It keeps its own time, in case its parent is killed, and proves that it reached the end.
RUNNER = """
import os, resource, runpy, signal, sys
seconds, memory, output = map(int, sys.argv[1:])
proof = sys.stdin.read()
for name, most in dict(AS=memory, FSIZE=output, CPU=seconds + 1, CORE=0).items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (most, most))
signal.alarm(seconds + 1)
proof = os.path.abspath(proof)
runpy.run_path("program.py", run_name="program")
os.mkdir(proof)
os._exit(0)
"""


def runs_to_its_end(program: str) -> bool:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        Path(scratch, "program.py").write_text(program, encoding="utf-8")
        proof, limits = secrets.token_hex(), map(str, (SECONDS, MEMORY_BYTES, OUTPUT_BYTES))
        with (
            tempfile.TemporaryFile() as output,
            subprocess.Popen(
                [sys.executable, "-I", "-X", "utf8", "-c", RUNNER, *limits],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=scratch,
                env={"HOME": scratch, "TMPDIR": scratch, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            ) as process,
        ):
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(proof.encode(), SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return os.path.isdir(Path(scratch, proof))  # noqa: PTH112  This one never raises.
