"""What translation needs to know of the cluster."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpu_core.api.policy import Policy
from gpu_core.k8s.objects import DeviceClass, Unparsed

Json = dict[str, Any]
Tree = MutableMapping[str, Any]
"""A part of a manifest, which is changed in place."""

Ask = dict[str, int | str]
"""All that one claim is made from. The numbers are resources, and the texts are options."""


@dataclass(frozen=True)
class Context:
    """The policy, and the objects that a namespace's pods can name or are bound by."""

    policy: Policy = field(default_factory=Policy)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """The specs of the namespace's GpuClaimParameters, by name."""
    classes: Mapping[str, DeviceClass] = field(default_factory=dict)
    limit_ranges: Sequence[Unparsed] = ()
