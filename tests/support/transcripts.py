"""The console sessions in the docs, for commands that need no cluster."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.cluster import ROOT


def _is_as_shown(output, shown):
    """A line of three dots stands for one or more lines that are left out."""
    pieces = map(re.escape, re.split(r"(?m)^\.\.\.\n", shown))
    return re.fullmatch(r"(?:.*\n)+".join(pieces), output)


def replay(page, heading):
    """Runs the first session under a heading. Returns each command's output, once it is as shown."""
    section = (ROOT / "docs" / page).read_text().partition(f"# {heading}\n")[2]
    session, outputs = re.search(r"```console\n(.*?)```", section, re.S)[1], []
    folder = ROOT
    for step in re.split(r"(?m)^\$ ", session)[1:]:
        command, _, shown = step.partition("\n")
        words = shlex.split(command)
        if words[0] == "cd":
            folder /= words[1]
            continue
        program = Path(sys.executable).with_name("kubectl-gpu")
        done = subprocess.run([program, *words[2:]], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert _is_as_shown(done.stderr + done.stdout, shown), done.stderr + done.stdout
        outputs.append(done.stdout)
    assert outputs
    return outputs
