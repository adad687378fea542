"""Several processes on loopback, started as torchrun starts them."""

import os
import subprocess
import sys


def torchrun(folder, program, *arguments, processes=2):
    """Gives what the program printed."""
    (folder / "program.py").write_text(program)
    start = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={processes}"]
    loopback = ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    done = subprocess.run(
        [*start, *loopback, folder / "program.py", *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
