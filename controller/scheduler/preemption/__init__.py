"""Makes room for a workload that does not fit: by moves, by evictions or else by a reservation.

Begin with `plan.make_room`.
"""
