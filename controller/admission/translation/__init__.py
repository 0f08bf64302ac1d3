"""Rewrites the ways in which a pod can ask for GPUs as claims. The webhook and kubectl both use it.

`pod` is always a pod or a pod template, as a tree that is changed in place. Both `serve_annotation`
and `translate` return what each new entry of resourceClaims stands for, and raise InputError.
"""

from controller.admission.translation.context import Ask, Context
from controller.admission.translation.other_systems import translate
from controller.admission.translation.own_annotation import serve_annotation
from controller.admission.translation.trees import annotations_of, check_size, containers_of

__all__ = [
    "Ask",
    "Context",
    "annotations_of",
    "check_size",
    "containers_of",
    "serve_annotation",
    "translate",
]
