"""The console sessions in the docs, for commands that need no cluster."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.cluster import ROOT


def replay(page, heading, folder):
    """Runs the first session under a heading. Returns each command's output, once it is as shown."""
    section = (ROOT / "docs" / page).read_text().partition(f"# {heading}\n")[2]
    session, outputs = re.search(r"```console\n(.*?)```", section, re.S)[1], []
    for step in re.split(r"(?m)^\$ ", session)[1:]:
        command, _, shown = step.partition("\n")
        words = shlex.split(command)
        if words[0] == "cat":
            (folder / words[1]).write_text(shown)
            continue
        program = Path(sys.executable).with_name("kubectl-gpu")
        done = subprocess.run([program, *words[2:]], cwd=folder, capture_output=True, text=True)
        assert done.stderr + done.stdout == shown
        outputs.append(done.stdout)
    assert outputs
    return outputs
