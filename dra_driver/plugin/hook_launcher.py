"""A program that becomes a CDI hook. It takes a root, the hook as JSON, and the plugin's pid.

The plugin cannot take these steps itself between fork and exec, because gRPC's fork handlers then
abort the child. It imports nothing of ours, so that it starts quickly.
"""

import ctypes
import json
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def main() -> None:
    root, hook, plugin_pid = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
    environment = dict(entry.split("=", 1) for entry in hook["env"])
    # Otherwise the hook of a plugin that was killed would wait for its answer for ever.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != plugin_pid:
        sys.exit("the plugin has ended")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited
    try:
        if root != "/":
            os.chroot(root)
        os.chdir("/")
        os.execve(hook["path"], hook["args"], environment)
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
