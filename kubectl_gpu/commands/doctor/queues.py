"""The ways in which Kueue can miscount, or never admit, a workload with our GPUs."""

from collections.abc import Collection, Iterator, Sequence

from controller.admission import translation
from controller.admission.kueue import GROUP, QUEUE_LABEL, REMEDY, UNCOUNTED
from gpu_core import names
from gpu_core.client import resources
from gpu_core.k8s.objects import ClaimSpec, DeviceClaim, Unparsed
from kubectl_gpu.commands.doctor.finding import Finding, others_objects
from kubectl_gpu.session import Session
from kubectl_gpu.views import kueue

CHECK = "Kueue"
_VERSIONS = "v1beta2 v1beta1"


def findings(
    jobs: Sequence[Unparsed],
    templates: Sequence[Unparsed],
    checks: Sequence[Unparsed],
    own_classes: Collection[str],
) -> Iterator[Finding]:
    claims = {t.key: ClaimSpec.model_validate(t.spec["spec"]).devices for t in templates}
    for job in (job for job in jobs if QUEUE_LABEL in job.metadata.labels):
        pod = job.spec["template"]
        if names.GPU in translation.annotations_of(pod):
            yield Finding(CHECK, f"Job {job.key}: {UNCOUNTED}", REMEDY, fatal=False)
        for entry in pod["spec"].get("resourceClaims", ()):
            key = f"{job.metadata.namespace}/{entry.get('resourceClaimTemplateName')}"
            devices = claims.get(key, DeviceClaim())
            options = (option for request in devices.requests for _, option in request.options())
            is_ours = any(option.device_class_name in own_classes for option in options)
            what = kueue.obstacle(devices) if is_ours else None
            what = "a named claim" if "resourceClaimName" in entry else what
            if what and job.spec.get("suspend"):
                problem = f"Job {job.key}: {kueue.refusal(entry['name'], what)}"
                yield Finding(CHECK, problem, REMEDY, fatal=False)
    for check in checks:
        if check.spec.get("controllerName") == f"{GROUP}/provisioning-request":
            yield Finding(
                CHECK,
                f"AdmissionCheck {check.key} asks the autoscaler for pods whose GPUs it cannot work out",
                "leave it out of the ClusterQueues for GPUs; admitted pods get nodes by autoscaler.kind",
                fatal=False,
            )


async def examine(session: Session) -> list[Finding] | None:
    """None if Kueue has no queue here."""
    queues = await others_objects(session, GROUP, _VERSIONS, "localqueues")
    if not queues:
        return None
    jobs, templates = [], []
    for namespace in sorted({queue.metadata.namespace for queue in queues}):
        jobs += await session.visible(resources.JOBS, namespace)
        templates += await session.visible(resources.WHOLE_TEMPLATES, namespace)
    checks = await others_objects(session, GROUP, _VERSIONS, "admissionchecks")
    classes = await session.visible(resources.CLASSES)
    own_classes = {item.key for item in classes if item.names_driver(names.DRIVER)}
    return list(findings(jobs, templates, checks, own_classes))
