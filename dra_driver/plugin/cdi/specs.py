"""The spec files, and the names by which the kubelet asks for their devices."""

import json
from pathlib import Path

from dra_driver.plugin.cdi.entries import Json
from gpu_core.runtime.files import read_or_none, write_atomically

KIND = "k8s.gpu.nvidia.com/claim"
_FILE_PREFIX = "k8s.gpu.nvidia.com-claim_"


def device_name(claim_uid: str, position: int) -> str:
    return f"{claim_uid}-{position}"


class SpecFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _file(self, claim_uid: str) -> Path:
        return self._folder / f"{_FILE_PREFIX}{claim_uid}.json"

    def write(self, claim_uid: str, common: Json, devices: dict[str, Json]) -> None:
        listed = [{"name": name, "containerEdits": edits} for name, edits in devices.items()]
        spec = {"cdiVersion": "0.5.0", "kind": KIND, "containerEdits": common, "devices": listed}
        text = json.dumps(spec)
        if read_or_none(self._file(claim_uid)) != text:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._file(claim_uid), text)

    def remove(self, claim_uid: str) -> None:
        self._file(claim_uid).unlink(missing_ok=True)

    def claim_uids(self) -> list[str]:
        return [
            f.stem.removeprefix(_FILE_PREFIX) for f in self._folder.glob(f"{_FILE_PREFIX}*.json")
        ]
