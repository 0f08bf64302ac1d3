"""The admission webhook. It has no side effects, and looks nothing up."""
