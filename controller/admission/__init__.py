"""The admission webhook. Its one side effect is to make the templates that pods are about to name."""
