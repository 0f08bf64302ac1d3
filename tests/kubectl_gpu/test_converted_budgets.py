"""The manual's queues, converted and then applied to a real API server."""

import pytest

from tests.support import make, transcripts
from tests.support.cluster import eventually
from tests.support.hardware import add_node
from tests.support.pods import bound


def conditions(api, name):
    status = api.budget_status(name)
    return {found["type"]: found["status"] for found in status.get("conditions", ())}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheduler", "parent", "team"), [("KAI", "research", "vision"), ("Kueue", "lab", "speech")]
)
def test_the_budgets_are_accepted_and_hold_a_team_to_its_queues_six_gpus(
    api, scheduler, parent, team
):
    (budgets,) = transcripts.replay("migration.md", f"From {scheduler}'s queues")
    add_node(api, "a", "h100:8")
    if scheduler == "KAI":
        api.run("kubectl", "label", "namespace", api.namespace, f"kai.scheduler/queue={team}")
    api.apply(budgets.replace("speech-dev", api.namespace))
    for name in (parent, team):
        eventually(lambda name=name: conditions(api, name).get("Valid") == "True")
    api.create(make.asking(make.pod("six"), "6"))
    bound(api, "six")
    api.create(make.asking(make.pod("seventh"), "1"))
    assert team in api.waiting("seventh", "BudgetLimit")
