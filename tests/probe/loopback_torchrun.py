"""The real torchrun, except that its store listens on loopback and not on every interface."""

import socket
import sys

from torch.distributed import TCPStore, run

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    # torchrun reuses a server that this process already has on its port.
    server = TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    run.main(["--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
