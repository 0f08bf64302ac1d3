"""Writes the generated files: gRPC stubs from proto/, and the chart's CRDs and lists of names.
It also copies the release's number to wherever that has to be spelt out.

With --check it writes nothing, and fails if a committed file is out of date.
"""

import io
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAML

from controller.admission import keys
from gpu_core import VERSION, names
from gpu_core.api.budget import BudgetSpec, BudgetStatus, Standing
from gpu_core.api.config import PARAMETER_KINDS
from gpu_core.api.foreign import known_names
from gpu_core.api.inventory import GpuNodeSpec, Inventory

ROOT = Path(__file__).resolve().parent.parent
CRDS = Path("deploy/helm/gpu-dra-driver/files/crds")
FOREIGN_NAMES = CRDS.with_name("foreign-names.json")
OWN_NAMES = CRDS.with_name("own-names.json")
NUMBERED = (CRDS.parent.with_name("Chart.yaml"), Path("README.md"), Path("docs/install.md"))
Schema = dict[str, Any]

_KEPT = ("description", "type", "enum", "minimum", "maximum", "minItems", "required")
# `kubectl explain` shows a field with no type as an Object. With the type integer, server-side apply
# would refuse "2", which has always been read as 2. This is Kubernetes' own form of such a field.
_INT_OR_STRING = {"type": "string", "format": "int-or-string", "x-kubernetes-int-or-string": True}
_OPEN = {"x-kubernetes-preserve-unknown-fields": True}


def stubs() -> dict[Path, str]:
    sources = sorted(str(p.relative_to(ROOT / "proto")) for p in (ROOT / "proto").rglob("*.proto"))
    services = [s for s in sources if "\nservice " in (ROOT / "proto" / s).read_text()]
    programs = Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as out:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}"]
        protoc += [f"--plugin={programs}/protoc-gen-{name}" for name in ("mypy", "mypy_grpc")]
        subprocess.run(
            [*protoc, f"--python_out={out}", f"--mypy_out=quiet:{out}", *sources], check=True
        )
        grpc = [f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet:{out}"]
        subprocess.run([*protoc, *grpc, *services], check=True)
        return {p.relative_to(out): p.read_text() for p in Path(out).rglob("*.py*")}


def structural(
    schema: Schema, definitions: Schema, by_people: bool, within: tuple[str, ...] = ()
) -> Schema:
    """Turns JSON Schema into the subset that CRDs allow.

    Where people write, the server must neither prune a misspelt field nor a null, and must let
    `50%` through: the webhook and the controller can then name the mistake.
    """
    if "anyOf" in schema:
        rest = {key: value for key, value in schema.items() if key != "anyOf"}
        inner = structural({**schema["anyOf"][0], **rest}, definitions, by_people, within)
        return {**inner, "nullable": True} if by_people else inner
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if name in within:
            return {"type": "object", **_OPEN}
        merged = {**definitions[name], **{k: v for k, v in schema.items() if k != "$ref"}}
        return structural(merged, definitions, by_people, (*within, name))
    result = {key: schema[key] for key in _KEPT if key in schema}
    if result.get("type") == "any":
        del result["type"]
        result |= _OPEN
    elif result.get("type") == "integer" and by_people:
        result |= _INT_OR_STRING
        if "maximum" in result:
            kind = f"A whole number from {result['minimum']} to {result['maximum']}."
            result["description"] = f"{kind} {result['description']}"
    if "properties" in schema:
        fields = schema["properties"].items()
        result["properties"] = {k: structural(v, definitions, by_people, within) for k, v in fields}
        result |= _OPEN if by_people else {}
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            result[key] = structural(schema[key], definitions, by_people, within)
    if by_people and "additionalProperties" in result:
        result["additionalProperties"]["nullable"] = True
    return result


def schema_of(model: type[BaseModel], by_people: bool = False) -> Schema:
    schema = model.model_json_schema(by_alias=True)
    return structural(schema, schema.get("$defs", {}), by_people)


def crd(kind: str, plural: str, scope: str, parts: Schema, columns: dict[str, str]) -> Schema:
    root = {"description": (parts.get("spec") or parts["status"])["description"]}
    version = {
        "name": names.API_VERSION.partition("/")[2],
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": {**root, "type": "object", "properties": parts}},
        "additionalPrinterColumns": [
            *({"name": n, "type": "string", "jsonPath": path} for n, path in columns.items()),
            {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        ],
        **({"subresources": {"status": {}}} if parts.keys() == {"spec", "status"} else {}),
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{names.GROUP}",
            "annotations": {"helm.sh/resource-policy": "keep"},
        },
        "spec": {
            "group": names.GROUP,
            "names": {"kind": kind, "plural": plural, "singular": kind.lower()},
            "scope": scope,
            "versions": [version],
        },
    }


def crds() -> dict[Path, str]:
    strategy = {"Strategy": ".spec.sharing.strategy"}
    documents = [
        crd(kind, kind.lower(), "Namespaced", {"spec": schema_of(model, by_people=True)}, strategy)
        for kind, model in PARAMETER_KINDS.items()
    ]
    parts = {"spec": schema_of(GpuNodeSpec), "status": schema_of(Inventory)}
    columns = {"Driver": ".status.driverVersion", "Problem": ".status.summary"}
    documents.append(crd("GpuNode", "gpunodes", "Cluster", parts, columns))
    parts = {"spec": schema_of(BudgetSpec, by_people=True), "status": schema_of(BudgetStatus)}
    columns = {"Parent": ".spec.parent", "Guaranteed": ".spec.guaranteed.memory"}
    columns |= {"By type": ".spec.guaranteed.gpus", "Limit": ".spec.limit.memory"}
    columns |= {"Used": ".status.used.memory", "Borrowed": ".status.borrowed.memory"}
    columns |= {"Valid": '.status.conditions[?(@.type=="Valid")].status'}
    documents.append(crd("GpuBudget", "gpubudgets", "Cluster", parts, columns))
    columns = {"Team": ".status.team.name", "Used": ".status.team.used.memory"}
    parts = {"status": schema_of(Standing)}
    documents.append(crd("GpuStanding", "gpustandings", "Namespaced", parts, columns))
    files = {}
    for document in documents:
        text = io.StringIO("# Generated by `make generate`.\n")
        text.seek(0, io.SEEK_END)
        writer = YAML()
        writer.width = 200
        writer.dump(document, text)
        files[CRDS / f"{document['spec']['names']['plural']}.yaml"] = text.getvalue()
    return files


def hook_names() -> dict[Path, str]:
    resources = (row for row in known_names.ROWS if row.kind is known_names.Kind.RESOURCE)
    found = {
        "resources": known_names.pattern_of(resources),
        "annotations": known_names.pattern_of(known_names.ABOUT_GPUS),
        "askingPrefixes": known_names.ASKING_PREFIXES,
    }
    own = {
        "uncheckedKeys": keys.UNCHECKED,
        "first": names.FIRST_HOOKS_PREFIX,
        "last": names.LAST_HOOKS_PREFIX,
    }
    files = {FOREIGN_NAMES: found, OWN_NAMES: own}
    return {path: json.dumps(content, indent=2) + "\n" for path, content in files.items()}


def release_numbers() -> dict[Path, str]:
    number = re.compile(r"(^version: |^appVersion: |/gpu-dra-driver:)[0-9.]+", re.MULTILINE)
    return {path: number.sub(rf"\g<1>{VERSION}", (ROOT / path).read_text()) for path in NUMBERED}


def main() -> None:
    generated = stubs() | crds() | hook_names() | release_numbers()
    files = {ROOT / path: text for path, text in generated.items()}
    stale = [path for path, text in files.items() if not path.exists() or path.read_text() != text]
    if stale and "--check" in sys.argv:
        sys.exit(f"out of date; run `make generate`: {', '.join(map(str, stale))}")
    for path in stale:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(files[path])


if __name__ == "__main__":
    main()
