"""`stepwatch probe` on one rank of a job in which a rank or a link is really slowed.

    slowed_job.py link:0-2,rank:1 PROBE_ARGUMENTS...

The probe knows nothing of it: the kernel paces the link's TCP sockets, and the rank is
interrupted by a timer, as a throttled one would be.
"""

import signal
import socket
import sys
import time

import psutil
import torch.distributed as dist

from stepwatch._cli import main

SO_MAX_PACING_RATE = 47
PACED_BYTES_PER_SECOND = 5_000_000
PAUSE_SECONDS = 0.02


def pace_link(ends):
    own = [each for each in psutil.Process().net_connections("tcp") if each.raddr]
    addresses = [None] * dist.get_world_size()
    dist.all_gather_object(addresses, [(each.laddr.port, each.raddr.port) for each in own])
    if dist.get_rank() not in ends:
        return
    (peer,) = set(ends) - {dist.get_rank()}
    shared = [each for each in own if (each.raddr.port, each.laddr.port) in addresses[peer]]
    assert shared, f"no connection to rank {peer}"
    for each in shared:
        with socket.fromfd(each.fd, each.family, each.type) as link:
            link.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, PACED_BYTES_PER_SECOND)


def throttle():
    """Leave the timing loops about a hundredth of the time, far below what any noise leaves."""

    def pause(_signal, frame):
        if frame.f_code.co_filename == "<timeit-src>":
            time.sleep(PAUSE_SECONDS)
        signal.setitimer(signal.ITIMER_REAL, 0.0002)

    signal.signal(signal.SIGALRM, pause)
    signal.setitimer(signal.ITIMER_REAL, 0.0002)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    dist.barrier()
    for kind, _, which in (fault.partition(":") for fault in sys.argv[1].split(",")):
        if kind == "link":
            pace_link([int(end) for end in which.split("-")])
        elif kind == "rank" and dist.get_rank() == int(which):
            throttle()
    status = main(["probe", *sys.argv[2:]])
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    time.sleep(0.1)  # As the probe does for its own group.
    dist.destroy_process_group()
    sys.exit(status)
