"""The main program of a worker process, and the messages that it exchanges.

It is run by path, perhaps by an interpreter in which tfaudit is not installed, and then finds
the package beside itself. Like all that it imports, it needs only NumPy and Python 3.9.
"""

from __future__ import annotations

import faulthandler
import importlib.util
import io
import os
import pathlib
import pickle
import signal
import sys
import threading
import time
import traceback
from typing import IO, Any


def send(stream: IO[bytes], payload: bytes) -> None:
    stream.write(len(payload).to_bytes(8, "big"))
    stream.write(payload)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    size = int.from_bytes(stream.read(8), "big")
    payload = stream.read(size)
    if not size or len(payload) < size:
        raise EOFError
    return pickle.loads(payload)


def array_from_bytes(dtype: str, shape: tuple[int, ...], data: bytearray) -> Any:
    import numpy as np

    return np.frombuffer(data, dtype).reshape(shape)


def scalar_from_bytes(dtype: str, data: bytearray) -> Any:
    return array_from_bytes(dtype, (), data)[()]


def portable_array(value: object) -> object:
    """A pickle reducer for arrays that NumPy 1 and NumPy 2 both read."""
    import numpy as np

    if isinstance(value, (np.number, np.bool_)):  # A scalar weight must keep its shape and type.
        return scalar_from_bytes, (value.dtype.str, value.tobytes())
    if isinstance(value, np.generic):
        return type(value.item()), (value.item(),)
    if type(value) is np.ndarray and not value.dtype.hasobject:
        data = pickle.PickleBuffer(np.ascontiguousarray(value).data) if value.size else b""
        return array_from_bytes, (value.dtype.str, value.shape, data)
    return NotImplemented


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    from tfaudit.errors import TfauditError

    class Pickler(pickle.Pickler):
        """Sends arrays in a form that any NumPy reads."""

        def reducer_override(self, value: object) -> Any:
            return portable_array(value)

    run = None
    while requests.peek(1):  # type: ignore[attr-defined]
        try:
            if run is None:
                sys.path.extend(path for path in receive(requests) if path not in sys.path)
                run = receive(requests)()
                reply: tuple[str, object] = "ready", None
            else:
                reply = "done", run(receive(requests))
        except TfauditError as error:
            reply = "refused", error
        except BaseException:  # A trainer may even call sys.exit.
            reply = "raised", traceback.format_exc()
        buffer = io.BytesIO()
        Pickler(buffer, 5).dump(reply)
        send(replies, buffer.getvalue())


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    os.killpg(0, signal.SIGKILL)


def main(requests: int, replies: int, parent: int) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=True)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    for descriptor in (requests, replies):
        os.set_inheritable(descriptor, False)
    with open(requests, "rb") as incoming, open(replies, "wb") as outgoing:
        _serve(incoming, outgoing)


if __name__ == "__main__":
    package = pathlib.Path(__file__).resolve().parents[2]
    sys.path[:] = [path for path in sys.path if pathlib.Path(path).resolve() != package / "trials"]
    spec = importlib.util.spec_from_file_location("tfaudit", package / "__init__.py")
    assert spec and spec.loader
    sys.modules["tfaudit"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["tfaudit"])
    importlib.import_module("tfaudit.trials.pools.worker").main(*map(int, sys.argv[1:]))
