"""jaxspec's commands, in processes of their own."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor


def python(*arguments, devices=None, **options):
    env = os.environ | ({"JAX_NUM_CPU_DEVICES": str(devices)} if devices else {})
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=600, **options)


def succeeding(*arguments, **options):
    outcome = python(*arguments, **options)
    assert outcome.returncode == 0, outcome.stderr[-3000:]
    return outcome.stdout


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def on_two_hosts(*arguments):
    """The last line that each process prints. Gloo prints too."""
    flags = "--coordinator", free_address(), "--processes", 2, "--join-timeout", 120, "--process-id"
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda id: succeeding(*arguments, *flags, id).splitlines()[-1], range(2)))
