"""Takes a pod from its scheduling gate to its allocation, and takes unused allocations back."""
