"""The hook that holds a container back until the plugin has set its hard limit.

It runs on the host, where we can count on a shell and no more. So it only hands the runtime's
description of the container to the plugin, and waits for the answer. With no answer, or any but
`ok`, the container does not start.
"""

from pathlib import Path

from dra_driver.plugin.cdi import specs
from dra_driver.plugin.cdi.specs import Json
from dra_driver.sharing.hard_limit import SHELL

DOORBELL = "doorbell"
STATE, REPLY = ".state", ".reply"
OK = "ok"
TIMEOUT_SECONDS = 45

# The reply gets its name last, so the plugin never finds one that nobody listens to yet.
SCRIPT = f"""set -e
cd "$1"
name="$2.$$"
trap 'rm -f "$name{STATE}" "$name{REPLY}"' EXIT
cat > "$name{STATE}"
rm -f "$name.new"
mkfifo "$name.new"
exec 3<> "$name.new"
mv "$name.new" "$name{REPLY}"
[ -p {DOORBELL} ] || {{ echo "the GPU plugin sets no hard limits here" >&2; exit 1; }}
echo 1<> {DOORBELL}
read -r answer <&3
[ "$answer" = {OK} ] || {{ printf '%s\\n' "$answer" >&2; exit 1; }}
"""


def hook(folder: Path, cdi_device: str) -> Json:
    arguments = ("-c", SCRIPT, "gpu-dra-limit", str(folder), cdi_device)
    return specs.hook("createRuntime", SHELL, *arguments) | {"timeout": TIMEOUT_SECONDS}
