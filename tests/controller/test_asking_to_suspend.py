"""What users are told as they apply a pod, a size or a budget that asks for suspending."""

import json

from controller.admission import suspending
from controller.admission.suspending import Wanted
from gpu_core import names
from gpu_core.api.policy import Policy
from gpu_core.api.settings import Settings
from gpu_core.api.share import Strategy
from tests.support import make

ASKS = {names.SUSPEND: "true"}


def said(api, item):
    """Whether it would be taken, and the error or the warnings."""
    words = ("kubectl", "create", "-n", api.namespace, "--dry-run=server", "-f-")
    done = api.attempt(*words, stdin=json.dumps(item))
    return done.returncode == 0, done.stderr


def test_what_could_never_be_suspended_is_taken_with_a_warning_that_says_why(api):
    api.create(make.template("sliced", make.devices(make.sliced("4Gi"))))
    api.create(make.template("mig", make.devices(device_class=names.MIG_CLASS)))
    for item, cause in (
        (make.asking(make.pod("p"), "8Gi"), "a process under MPS cannot be suspended"),
        (make.asking(make.deployment("d", 1), "1g.10gb"), "under MIG"),
        (make.pod("p", ["mig"]), "under MIG"),
        (make.asking(make.pod("p"), "2"), "it has 2 GPUs"),
        (make.asking(make.job("j", 2, gang_size=2), "1"), "it is in a gang"),
    ):
        taken, warning = said(api, make.noted(item, ASKS))
        assert (taken, "never suspended" in warning, cause in warning) == (True, True, True)
    for item in (make.asking(make.job("j", 2), "1"), make.pod("p", ["sliced"])):
        assert said(api, make.noted(item, ASKS)) == (True, "")
    taken, warning = said(api, make.noted(make.parameters("tenth", make.mps(10)), ASKS))
    assert (taken, "under MPS" in warning) == (True, True)


def test_a_request_with_one_option_that_would_do_gets_no_warning():
    whole, shared = Wanted(Settings(), 1, False), Wanted(Settings(strategy=Strategy.MPS), 1, False)
    assert suspending.check_pod({}, [[shared, whole]], Policy(), "It") == []
    assert "it has 2 GPUs" in suspending.check_pod({}, [[whole], [whole]], Policy(), "It")[0]
    (warning,) = suspending.check_pod({}, [[whole]], Policy(allocator="scheduler"), "It")
    assert "needs allocator: controller" in warning


def test_a_mistake_in_a_budget_or_a_size_is_refused_with_its_field(api):
    def budget(**spec):
        return make.budget("vision", [api.namespace], **spec)

    for item, words in (
        (budget(idle="2h"), "spec.idle in body must be of type object"),
        (budget(idle={}), "spec.idle.after: Required value"),
        (budget(idle={"after": 120}), "spec.idle.after: 120 is not a duration; give it a unit"),
        (budget(idle={"after": "2 hours"}), "did you mean 2h?"),
        (budget(idle={"after": "1s"}), "is out of range"),
        (budget(idle={"after": "2h", "suspend": True}), "spec.idle.suspend: unknown field"),
        (budget(suspend="yes"), "spec.suspend in body must be of type boolean"),
        (make.parameters("p", {"suspend": True}), f"put the annotation {names.SUSPEND}"),
        (make.annotated(make.parameters("p", {}), suspend="yes"), 'write "true" or "false"'),
    ):
        taken, error = said(api, item)
        assert (taken, words in error) == (False, True), error


def test_sizes_shows_which_ask_and_which_do_so_in_vain(api):
    for name, spec in (("sliced", make.sliced("4Gi")), ("tenth", make.mps(10))):
        api.create(make.noted(make.parameters(name, spec), ASKS))
    rows = [" ".join(line.split()) for line in api.gpu("sizes", "-n", api.namespace).splitlines()]
    assert rows[1:3] == [
        f"sliced TimeSlicing 4Gi, suspend {api.namespace}",
        f"tenth MPS 10%, suspend {api.namespace}",
    ]
    assert rows[3].startswith("! its pods are evicted and never suspended: a process under MPS")
