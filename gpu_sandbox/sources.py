"""The chart and the image's sources, whether we run from a checkout or from an installed wheel."""

from pathlib import Path

_PACKAGED = Path(__file__).parent / "source"
PACKAGES = Path(__file__).parent.parent
ROOT = _PACKAGED if _PACKAGED.exists() else PACKAGES
CHART_IN_TREE = "deploy/helm/gpu-dra-driver"
CHART = ROOT / CHART_IN_TREE
