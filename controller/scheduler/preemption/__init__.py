"""Makes room for a workload that does not fit: by moves, by evictions or, failing those, by a hold.

`policy` says who may be a victim, `search` finds the least harmful set that really frees the room,
`evictions` turns that into a decision, and `starvation` is the last resort.
"""
