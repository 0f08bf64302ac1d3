"""Translation on its own: a pod in, and the claims of each of its containers out."""

from controller.admission import serving, translation
from controller.admission.translation import templates
from controller.admission.translation.context import Context
from gpu_core import booking


def translated(pod, context=None):
    """The pod as it is stored in a namespace with translation on."""
    return serving.served(pod, context or Context(), "Pod p", translating=True)[0]


def claims_of(pod, context=None):
    """The `devices` of each claim that it gets, by its name in the pod."""
    recorded = templates.read_annotation(translation.annotations_of(translated(pod, context)), "")
    return {
        alias: templates.template_for(terms)["spec"]["spec"]["devices"]
        for alias, terms in recorded.items()
    }


def granted(world, pod, context=None):
    """What the world gives a pod of one container, in words; or the reason that it does not."""
    outcome = world.place_claims(claims_of(pod, context))
    if not isinstance(outcome, list):
        return outcome.reason.value
    return "; ".join(
        f"{world.gpus[grant.gpu_uuid].index}: {booking.describe(grant.share)}" for grant in outcome
    )
