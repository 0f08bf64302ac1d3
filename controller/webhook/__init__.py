"""The admission webhook. It has no side effects."""
