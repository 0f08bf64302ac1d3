"""Answers tenants, who may not list the nodes, other namespaces' claims or the plugins' figures."""
