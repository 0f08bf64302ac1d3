"""Where a pod goes. Pure: a view of the cluster goes in, and a plan or the reasons come out."""
