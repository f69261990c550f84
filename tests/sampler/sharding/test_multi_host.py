"""Two processes of two devices each, on loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest

from examples import multi_host

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

# JAX has no setting for it, and its CPU collectives would listen at the address of the machine's host name.
ON_LOOPBACK = """
import functools, runpy, sys
from jax._src.lib import _jax

_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_each_process_reads_the_tokens_of_one_device():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-c", ON_LOOPBACK, multi_host.__file__, address, "2"]
    processes = [
        subprocess.Popen([*command, index], env=environment, stdout=subprocess.PIPE, text=True)
        for index in "01"
    ]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]

    # The collectives' library also prints.
    first, second = (json.loads(output[output.index("{") : output.rindex("}") + 1]) for output in outputs)
    assert first == second
    seeds = first["seeds"]
    assert len({seeds[row] for row in (2, 3, 6, 7)}) == 4
    params = [each.replace(seed=seed) for each, seed in zip(multi_host.PARAMS * 2, seeds, strict=True)]
    assert multi_host.generate(params) == first
