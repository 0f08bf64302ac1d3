"""Which skips CI accepts, shown by running pytest on a file that skips."""

import os
import subprocess
import sys

import pytest

from tests.support import skips
from tests.support.cluster import ROOT

WAYS_TO_SKIP = {
    "test_in_body.py": "def test_it(): pytest.skip(REASON)",
    "test_by_mark.py": "@pytest.mark.skipif(True, reason=REASON)\ndef test_it(): pass",
    "test_in_fixture.py": "@pytest.fixture\ndef f(): pytest.skip(REASON)\ndef test_it(f): pass",
    "test_on_import.py": "pytest.skip(REASON, allow_module_level=True)",
}
NO_ROOT = "a real kubelet cannot run here: not running as root"


@pytest.mark.parametrize(
    ("ci", "reason", "code", "summary"),
    [
        pytest.param("true", NO_ROOT, 1, "1 failed, 3 errors in", id="unexpected"),
        pytest.param("true", skips.NO_CLUSTER_AUTOSCALER, 0, "4 skipped in", id="expected"),
        pytest.param("", NO_ROOT, 0, "4 skipped in", id="outside-ci"),
    ],
)
def test_a_skip_fails_only_in_ci_and_only_if_it_is_not_listed(tmp_path, ci, reason, code, summary):
    for name, text in WAYS_TO_SKIP.items():
        (tmp_path / name).write_text(f"import pytest\nREASON = {reason!r}\n{text}\n")
    options = ["-q", "-p", skips.__name__, "--continue-on-collection-errors"]
    environment = {"CI": ci, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        cwd=tmp_path,
        env=os.environ | environment | {"PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines()[-1].startswith(summary), done.stdout + done.stderr
    assert done.returncode == code


def test_the_public_data_may_be_missed_only_where_its_folder_is_absent(tmp_path):
    assert skips.NO_PUBLIC_DATA in skips.expected(tmp_path)
    (tmp_path / "data").mkdir()
    assert skips.NO_PUBLIC_DATA not in skips.expected(tmp_path)


def test_this_suite_is_held_to_the_list(pytestconfig):
    assert pytestconfig.pluginmanager.is_registered(skips)
