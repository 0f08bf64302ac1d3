"""The process in which NVML lives: JSON lines in, JSON lines out, one thread for each call."""

import json
import os
import sys
import threading
from typing import Any

from dra_driver.gpu import nvml_calls

_output = threading.Lock()


def _answer(request: dict[str, Any]) -> None:
    try:
        reply = {"result": getattr(nvml_calls, request["call"])(*request["arguments"])}
    except nvml_calls.Error as error:
        reply = {"error": str(error), "code": error.value}
    except Exception as error:
        reply = {"error": f"{type(error).__name__}: {error}", "code": 0}
    with _output:
        print(json.dumps({"id": request["id"], **reply}), flush=True)


def main() -> None:
    for line in sys.stdin:
        threading.Thread(target=_answer, args=(json.loads(line),), daemon=True).start()
    os._exit(0)  # a thread may be stuck inside the driver


if __name__ == "__main__":
    main()
