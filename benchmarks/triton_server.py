"""The real Triton server with kiln's back end, on the loopback address, for the slow tests and the benchmark."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kiln

# The server is a program inside PyTriton's wheel, and needs none of that package's Python dependencies.
PACKAGES = ["nvidia-pytriton==0.7.0", "tritonclient==2.59.0", "python-rapidjson"]
FOLDER = Path(os.environ.get("KILN_TRITON", Path(__file__).parent.parent / "build" / "triton"))
SERVER = FOLDER / "pytriton" / "tritonserver" / "bin" / "tritonserver"


def client_module() -> Any:
    """`tritonclient.grpc`. The first call installs it, with the server, in a folder of their own."""
    if not SERVER.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*install, "--target", str(FOLDER), *PACKAGES], check=True)
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    import tritonclient.grpc

    return tritonclient.grpc


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def serve(repository: Path, *options: str) -> Iterator[str]:
    """Gives the server's address once it answers. Its log goes beside the repository."""
    grpc, port, log = client_module(), free_port(), repository.with_suffix(".log")
    command = [str(SERVER), f"--model-repository={repository}", "--allow-http=false", "--allow-metrics=false"]
    command += [f"--backend-directory={Path(kiln.triton_backend()).parent}", "--exit-timeout-secs=5"]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={port}", *options]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 120
            while "Started GRPCInferenceService" not in log.read_text():
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Triton did not start:\n{log.read_text()}")
                time.sleep(0.1)
            with grpc.InferenceServerClient(f"127.0.0.1:{port}") as client:
                client.is_server_live()
            yield f"127.0.0.1:{port}"
            server.terminate()
            if server.wait(30):
                raise RuntimeError(f"Triton exited with {server.returncode}:\n{log.read_text()}")
        finally:
            server.kill()


def as_inputs(arrays: dict[str, NDArray[np.generic]]) -> list[Any]:
    grpc = client_module()
    from tritonclient.utils import np_to_triton_dtype

    return [
        grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
