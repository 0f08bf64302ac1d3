"""Pods, nodes and claims with the oddest values that might pass the API server's validation."""

from tests.support import make

QUANTITIES = [
    "0",
    "1",
    "1e102",
    "1e-102",
    "9" * 60,
    "1n",
    "8Ei",
    "1E",
    "+.5",
    "5.",
    "1e999",
    "0e99",
]
TIMES = [None, "0000-01-01T00:00:00Z", "0001-01-01T00:00:00+14:00", "9999-12-31T23:59:59-14:00"]
TEXTS = ["", "a", "\x00\x1b[31m", "\U0001f600\u2028", '"]}{[\\', "x" * 5000, "-1", "1e9", "\ud800"]
NUMBERS = [0, 1, -1, 2, 32, 33, 2**31 - 1, 2**63 - 1]
JSON = [
    None,
    [],
    {"kind": []},
    "RAW:" + "[" * 1200 + "]" * 1200,
    "RAW:" + '{"a":' * 250 + "{}" + "}" * 250,
    "RAW:" + "9" * 300,
    "RAW:1e308",
    'RAW:"\\ud800"',
    'RAW:{"a":1,"a":2}',
]
SELECTORS = [
    "true",
    "device.attributes['gpu.nvidia.com'].absent == 1",
    "1 / 0 == 1",
    "device.attributes['dra.net'].numaNode == 0",
    "sets.contains([1], [1])",
    "quantity('1e102').isInteger()",
    "(" * 28 + "true" + ")" * 28,
    "dyn(1)",
    "device.attributes.exists(domain, domain.matches('('))",
]


class OddObjects:
    def __init__(self, chance):
        self._chance = chance
        self._pick = chance.choice

    def _some(self, **fields):
        """A few of them, since one that is invalid has the whole object refused."""
        return {name: value for name, value in fields.items() if self._chance.random() < 0.3}

    def _requirement(self):
        operator = self._pick(["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"])
        values = [] if "Exist" in operator else [self._pick(["a", "9" * 60, "1"])]
        return {"key": self._pick(["app", "zone"]), "operator": operator, "values": values}

    def _selector(self):
        return self._pick(
            [None, {}, {"matchLabels": {"app": ""}}, {"matchExpressions": [self._requirement()]}]
        )

    def _affinity(self):
        required = "requiredDuringSchedulingIgnoredDuringExecution"
        term = {"topologyKey": self._pick(["zone", "kubernetes.io/hostname"])} | self._some(
            labelSelector=self._selector(),
            namespaceSelector=self._selector(),
            namespaces=["a", "b"],
        )
        terms = self._pick([[{}], [{"matchExpressions": [self._requirement()]}]])
        return self._some(
            nodeAffinity={required: {"nodeSelectorTerms": terms}},
            podAffinity={required: [term]},
            podAntiAffinity={required: [term] * self._pick([1, 200])},
        )

    def _amounts(self):
        return self._some(
            **{n: self._pick(QUANTITIES) for n in ("cpu", "memory", "ephemeral-storage")}
        )

    def _condition(self, *kinds):
        given = {"type": self._pick(kinds), "status": self._pick(["True", "False", ""])}
        reasons = [*TEXTS, "Infeasible", "SchedulerError", "TooCostly", "NoScheduler"]
        return given | {"lastTransitionTime": self._pick(TIMES), "reason": self._pick(reasons)}

    def metadata(self):
        entry = {
            "manager": "m",
            "operation": "Update",
            "apiVersion": "v1",
            "fieldsType": "FieldsV1",
        }
        nested = "RAW:" + '{"f:a":' * 250 + "{}" + "}" * 250
        translated = [
            *TEXTS,
            "[]",
            '{"a": 1}',
            '{"a": {}}',
            "[" * 5000,
            '{"a": {"nvidia.com/gpu": "1e99"}}',
        ]
        return self._some(
            managedFields=[entry | {"fieldsV1": nested, "time": self._pick(TIMES)}],
            annotations={f"{make.GROUP}/translated": self._pick(translated)},
            labels={"app": self._pick(["", "a"])},
        )

    def pod(self, name, claims, nodes):
        used = self._chance.sample(claims, min(len(claims), self._pick([0, 1, 1, 2])))
        container = make.container(claims=used, resources={"requests": self._amounts()})
        container |= self._some(
            image=self._pick(["a", "/:@", "\u00e9"]),
            ports=[{"containerPort": 1, "hostPort": 1, "hostIP": self._pick(TEXTS)}],
        )
        spread = {"maxSkew": 2**31 - 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
        fields = self._some(
            nodeName=self._pick(nodes),
            affinity=self._affinity(),
            topologySpreadConstraints=[spread | {"labelSelector": self._selector()}],
            tolerations=[{"operator": "Exists", "effect": "NoExecute"}],
            volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "../x"}}],
        )
        pod = make.pod(name, claims=used, containers=[container], **fields)
        return pod | {"metadata": pod["metadata"] | self.metadata()}

    def pod_status(self):
        container = {"name": "main", "image": "", "imageID": "", "ready": False, "restartCount": 0}
        kinds = (
            "PodScheduled",
            "PodResizePending",
            "PodReadyToStartContainers",
            f"{make.GROUP}/Allocated",
        )
        return self._some(
            phase=self._pick(["Unknown", "Running", ""]),
            conditions=[self._condition(*kinds)],
            containerStatuses=[container | {"allocatedResources": self._amounts()}],
            nominatedNodeName="nowhere",
        )

    def node_change(self):
        taint = {
            "key": "a",
            "value": "9" * 60,
            "effect": "NoSchedule",
            "timeAdded": self._pick(TIMES),
        }
        return {
            "metadata": self.metadata() | self._some(labels={"zone": self._pick(["", "9" * 60])}),
            "spec": self._some(taints=self._pick([None, [taint]])),
            "status": self._some(
                allocatable=self._amounts(),
                conditions=[self._condition("Ready") | {"status": "True"}],
                nodeInfo={"kubeletVersion": self._pick(TEXTS)},
            ),
        }

    def _config(self):
        odd = self._pick([*JSON, *QUANTITIES, *NUMBERS])
        foreign = {"opaque": {"driver": "dra.net", "parameters": {"a": odd}}}
        return self._pick(
            [
                foreign,
                foreign,
                make.config(make.mps(10)),
                make.config(make.mps(memory=odd)),
                make.config({"selector": {"index": odd}}),
                make.config(kind="TranslatedResources", resources={"nvidia.com/gpu": odd}),
            ]
        )

    def claim(self, name):
        device_class = self._pick([make.DRIVER, make.DRIVER, "mig.nvidia.com", "nic", "absent"])
        fields = self._some(count=self._pick(NUMBERS), cel=self._pick(SELECTORS))
        toleration = {
            "operator": "Exists",
            "effect": "NoExecute",
            "tolerationSeconds": self._pick(NUMBERS),
        }
        devices = make.devices(
            device_class=device_class, **fields, **self._some(tolerations=[toleration])
        )
        devices["config"] = [self._config()]
        devices |= self._some(constraints=[{"matchAttribute": "a.example.com/b"}])
        claim = make.claim(name, self._pick([devices] * 9 + [{}]))
        return claim | {"metadata": claim["metadata"] | self.metadata()}

    def foreign_allocation(self):
        result = {"request": "gpu", "driver": "dra.net", "pool": "p", "device": "d"}
        config = {
            "source": "FromClass",
            "opaque": {"driver": "dra.net", "parameters": {"a": self._pick(JSON)}},
        }
        terms = self._pick([None, [], [{}]])
        allocation = {"devices": {"results": [result], "config": [config]}}
        return {"allocation": allocation | self._some(nodeSelector={"nodeSelectorTerms": terms})}
