"""Manifests, in few words."""

import copy

GROUP = "gpu.resource.nvidia.com"
API = f"{GROUP}/v1alpha1"
DRIVER = "gpu.nvidia.com"


def mps(percent=None, memory=None, scope=None, **config):
    limits = {"defaultActiveThreadPercentage": percent, "defaultPinnedDeviceMemoryLimit": memory}
    config |= {name: value for name, value in limits.items() if value is not None}
    return {
        "sharing": {"strategy": "MPS", "mpsConfig": config} | ({"scope": scope} if scope else {})
    }


def seats(count, time_slice="Default"):
    config = {"maxClients": count, "timeSlice": time_slice}
    return {"sharing": {"strategy": "TimeSlicing", "timeSlicingConfig": config}}


def sliced(memory, **config):
    return {"sharing": {"timeSlicingConfig": {"memory": memory, **config}}}


def hard(spec):
    return spec | {"sharing": spec.get("sharing", {}) | {"enforcement": "Hard"}}


def capped(spec):
    return spec | {"sharing": spec["sharing"] | {"neighbours": "Capped"}}


def cgpu(memory=None, percent=None):
    config = {name: v for name, v in {"memory": memory, "computePercentage": percent}.items() if v}
    return {"sharing": {"strategy": "CGPU", "cgpuConfig": config}}


def mig(profile):
    return {"mig": {"profile": profile}}


def on_index(index):
    return {"selector": {"index": index}}


def config(spec=None, requests=None, kind="GpuClaimParameters", **fields):
    nvidia = kind in ("GpuConfig", "MigDeviceConfig")
    parameters = {
        "apiVersion": "resource.nvidia.com/v1beta1" if nvidia else API,
        "kind": kind,
        **fields,
    }
    parameters |= {} if spec is None else {"spec": spec}
    return {"opaque": {"driver": DRIVER, "parameters": parameters}} | (
        {"requests": requests} if requests else {}
    )


def exactly(device_class=DRIVER, cel=None, **fields):
    return {"deviceClassName": device_class, **fields} | (
        {"selectors": [{"cel": {"expression": cel}}]} if cel else {}
    )


def devices(spec=None, **request):
    """One request, with these parameters in place."""
    return {
        "requests": [{"name": "gpu", "exactly": exactly(**request)}],
        "config": [config(spec)] if spec else [],
    }


def hard_to_search():
    """On four H100s it passes every count and fits in no way: each 4g leaves room for one 2g."""
    profiles = ["1g.10gb"] * 4 + ["1g.20gb"] + ["2g.20gb"] * 5 + ["4g.40gb"] * 4
    rule = "device.attributes['gpu.nvidia.com'].profile == '{}'"
    asks = (exactly("mig.nvidia.com", rule.format(profile)) for profile in profiles)
    return {"requests": [{"name": f"r{n}", "exactly": ask} for n, ask in enumerate(asks)]}


def claim(name, devices):
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": {"devices": devices},
    }


def template(name, devices):
    return claim(name, devices) | {
        "kind": "ResourceClaimTemplate",
        "spec": {"spec": {"devices": devices}},
    }


def parameters(name, spec, kind="GpuClaimParameters"):
    return {"apiVersion": API, "kind": kind, "metadata": {"name": name}, "spec": spec}


def container(name="main", claims=(), **fields):
    resources = fields.pop("resources", {}) | {
        "claims": [c if isinstance(c, dict) else {"name": c} for c in claims]
    }
    return {"name": name, "image": "busybox:1.37", "resources": resources, **fields}


def owner(controller=True):
    """Without `controller`, the reference serves only garbage collection."""
    return {
        "apiVersion": "example.com/v1",
        "kind": "Experiment",
        "name": "owner",
        "uid": "00000000-0000-0000-0000-000000000001",
        "controller": controller,
    }


def pod(name, templates=(), claims=(), labels=None, cpu=None, limits=None, **spec):
    """One container that uses every claim, unless `containers` says otherwise."""
    entries = [{"name": t, "resourceClaimTemplateName": t} for t in templates]
    entries += [{"name": c, "resourceClaimName": c} for c in claims]
    resources = ({"requests": {"cpu": cpu}} if cpu else {}) | ({"limits": limits} if limits else {})
    spec = {
        "containers": [container(claims=[*templates, *claims], resources=resources)],
        "terminationGracePeriodSeconds": 1,
        **({"resourceClaims": entries} if entries else {}),
        **spec,
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": spec,
    }


def deployment(name, replicas, **pod_fields):
    spec = pod(name, **pod_fields)["spec"]
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": {"app": name}},
            "template": {"metadata": {"labels": {"app": name}}, "spec": spec},
        },
    }


def apart(app, key="kubernetes.io/hostname"):
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def rather_apart(app, kind="podAntiAffinity"):
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": "kubernetes.io/hostname"}
    preferred = [{"weight": 100, "podAffinityTerm": term}]
    return {kind: {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}


def rather_near(app):
    return rather_apart(app, "podAffinity")


def device_class(name, *expressions, **fields):
    selectors = [{"cel": {"expression": expression}} for expression in expressions]
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "DeviceClass",
        "metadata": {"name": name},
        "spec": {"selectors": selectors, **fields},
    }


def quota(hard):
    return {
        "apiVersion": "v1",
        "kind": "ResourceQuota",
        "metadata": {"name": "gpus"},
        "spec": {"hard": hard},
    }


def taint_rule(name="repair", effect="NoExecute", api="resource.k8s.io/v1", taint=None, **selector):
    taint = {"key": "example.com/repair", "effect": effect, **(taint or {})}
    return {
        "apiVersion": api,
        "kind": "DeviceTaintRule",
        "metadata": {"name": name},
        "spec": {"deviceSelector": selector, "taint": taint},
    }


def tolerating(**fields):
    """The fields of a request that tolerates `taint_rule`'s taint."""
    return {"tolerations": [{"key": "example.com/repair", "operator": "Exists", **fields}]}


def disruption_budget(name, app):
    """It keeps one of the app's pods."""
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": app}}},
    }


def budget(name, namespaces, guaranteed=None, limit=None, **spec):
    """A plain `limit` is of memory."""
    spec |= {"guaranteed": {"memory": guaranteed}} if guaranteed else {}
    if limit is not None:
        spec["limit"] = limit if isinstance(limit, dict) else {"memory": limit}
    return {
        "apiVersion": API,
        "kind": "GpuBudget",
        "metadata": {"name": name},
        "spec": {"namespaces": namespaces, **spec},
    }


def job(name, parallelism, completions=None, gang_size=None, **pod_fields):
    annotations = {f"{GROUP}/gang-size": str(gang_size)} if gang_size else {}
    template = {
        "metadata": {"labels": {"app": name}, "annotations": annotations},
        "spec": pod(name, restartPolicy="Never", **pod_fields)["spec"],
    }
    spec = {"parallelism": parallelism, "completions": completions or parallelism}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name},
        "spec": spec | {"backoffLimit": 100, "template": template},
    }


def priority_class(name, value):
    return {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": name},
        "value": value,
    }


def annotated(item, **annotations):
    """`gang_size="2"` gives our annotation gang-size."""
    own = {f"{GROUP}/{name.replace('_', '-')}": text for name, text in annotations.items()}
    return item | {"metadata": item["metadata"] | {"annotations": own}}


def noted(item, annotations):
    """With these annotations on it, or on its pod template."""
    item = copy.deepcopy(item)
    metadata = item["spec"].get("template", item).setdefault("metadata", {})
    metadata["annotations"] = metadata.get("annotations", {}) | annotations
    return item


def asking(item, value):
    return noted(item, {f"{GROUP}/gpu": value})


def limit_range(**limit):
    return {
        "apiVersion": "v1",
        "kind": "LimitRange",
        "metadata": {"name": "gpus"},
        "spec": {"limits": [{"type": "Container", **limit}]},
    }


def limited(name, limits, **fields):
    """A container."""
    return {"name": name, "image": "busybox:1.37", "resources": {"limits": limits}, **fields}
