"""The programs that run on a GPU node: the kubelet plugin and the MPS supervisor."""
