"""stepwatch demo: starts two ranks of a small job on loopback, and waits for them."""

import argparse
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

_RANKS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output-dir", metavar="DIR", help="the run folder (default: stepwatch-demo/<time>)"
    )


def run(arguments: argparse.Namespace) -> int:
    folder = Path(arguments.output_dir or f"stepwatch-demo/{time.strftime('%Y%m%d-%H%M%S')}")
    folder.mkdir(parents=True, exist_ok=True)
    print(
        "Training a small model on two CPU ranks. Rank 1 has a slow loader, and it hangs once.\n",
        flush=True,
    )
    if status := _run_ranks(folder):
        print(f"stepwatch: a rank of the demo ended with status {status}", file=sys.stderr)
        return 1
    quoted = shlex.quote(str(folder))
    print(
        f"\nThe results are in {folder}. Open report.html there, or see the tables with:\n"
        f"  {shlex.quote(sys.executable)} -m stepwatch analyze {quoted}"
    )
    return 0


def _run_ranks(folder: Path) -> int:
    """What torchrun does, but with a store that listens on loopback alone."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "GROUP_RANK": "0",
        "LOCAL_WORLD_SIZE": str(_RANKS),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "OMP_NUM_THREADS": "1",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_RUN_ID": "demo",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(_RANKS),
    }
    command = [sys.executable, "-m", "stepwatch._commands.demo_job", str(folder)]
    with ExitStack() as cleanup:
        earlier = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        cleanup.callback(signal.signal, signal.SIGTERM, earlier)
        ranks = []
        for rank in map(str, range(_RANKS)):
            own = {**environment, "RANK": rank, "LOCAL_RANK": rank}
            ranks.append(cleanup.enter_context(subprocess.Popen(command, env=own)))
            cleanup.callback(ranks[-1].kill)

        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        store = TCPStore(
            "127.0.0.1",
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=False,  # In older torch, only the other server can be given a socket.
        )
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            time.sleep(0.1)
        del store
    return next(filter(None, statuses), 0)
