"""`gpu-sandbox demo`."""
