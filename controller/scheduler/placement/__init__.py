"""Where a pod goes. Pure: a view of the cluster goes in, and a plan or the reasons come out.

The scheduler's speed comes from process-wide caches, which rely on these identities:

- A GPU's model (`GpuInfo.model`) is interned by `node_state`. It keys `offers`, `costs.of_share`,
  `Placer.models`, `DeviceNeeds.barred` and `PodSize.models`. If the cache forgets one, nodes
  that are read later get a twin, which counts as one more model: it is priced and barred apart.
- An `Occupancy` is interned by `occupancy_of`. It keys `offers.moves`, `costs.by_namespace`, the
  scorer's mix and `likeness.of_gpus`. `quota/costs.py` and `queue/hints.py` skip a GPU whose
  occupancy `is` the old one. If the cache forgets one, its twin is only worked out again: so
  `is` proves that nothing changed, and `is not` proves nothing.
- `NodeState.gpus` is one tuple for as long as the node's hardware stays the same. `Placer.update`
  and `queue/hints.py` take another tuple for new hardware, which costs a retry of all that waits.
- A `Stock` is one object for as long as other drivers publish the same on its node. It keys the
  selectors' answers in `other_matching`, and `queue/hints.py` takes another for new hardware.
- A `NodeState` is never changed, only replaced. `Snapshot.is_current`, `forecast.py`
  and `Fragmentation.score` keep what they know of a node while it `is` the same, and else redo it.
- `DeviceNeeds` and `Term` are interned by `one_copy`, but compared by value, as `Demand` is. A
  forgotten one only makes comparing slower. `hash_once` needs their fields never to change.
- A `Fit` in the placer's heap counts only while it `is` its node's latest.

No key may hold what changes by itself, such as measured use, a time or a resourceVersion: each
sample would void every cache and wake every waiting pod. What a cache returns must not be changed.
"""
