"""GPU models, from NVIDIA's MIG user guide and public nvidia-smi output."""

from typing import NamedTuple


class Profile(NamedTuple):
    """One MIG profile of a model."""

    kind: int
    """The NVML_GPU_INSTANCE_PROFILE_* constant."""
    id: int
    compute_slices: int
    limit: int
    size: int
    starts: tuple[int, ...]
    name: str
    memory_mib: int
    multiprocessors: int

    @property
    def takes_media_engines(self) -> bool:
        return self.name.endswith("+me")


class Model(NamedTuple):
    """One product, as NVML describes it."""

    product: str
    memory_mib: int
    reserved_mib: int
    architecture: int
    capability: tuple[int, int]
    multiprocessors: int
    profiles: tuple[Profile, ...] = ()
    nvlink: bool = False

    def profile(self, profile_id: int) -> Profile | None:
        return next((profile for profile in self.profiles if profile.id == profile_id), None)

    def compute_profiles(self, instance: Profile) -> dict[int, tuple[int, int]]:
        """The slices and SMs of each NVML_COMPUTE_INSTANCE_PROFILE_* that a GPU instance offers."""
        smallest = self.profiles[0].multiprocessors
        offered = {
            kind: (slices, slices * smallest)
            for slices, kind in _COMPUTE_KINDS.items()
            if slices < instance.compute_slices
        }
        filling = (instance.compute_slices, instance.multiprocessors)
        if instance.compute_slices == 1 and instance.multiprocessors > smallest:
            return {_COMPUTE_KINDS[1]: (1, smallest), _ONE_SLICE_REV1: filling}
        return offered | {_COMPUTE_KINDS[instance.compute_slices]: filling}


_COMPUTE_KINDS = {1: 0, 2: 1, 3: 2, 4: 3, 7: 4}
_ONE_SLICE_REV1 = 7
_SEVEN_SLICES = (
    (0, 19, 1, 7, 1, (0, 1, 2, 3, 4, 5, 6)),
    (9, 15, 1, 4, 2, (0, 2, 4, 6)),
    (1, 14, 2, 3, 2, (0, 2, 4)),
    (2, 9, 3, 2, 4, (0, 4)),
    (3, 5, 4, 1, 4, (0,)),
    (4, 0, 7, 1, 8, (0,)),
)


def _seven(gb: tuple[int, ...], mib: tuple[int, ...], sms: tuple[int, ...]) -> tuple[Profile, ...]:
    rows = zip(_SEVEN_SLICES, gb, mib, sms, strict=True)
    plain = [
        Profile(*shape, f"{shape[2]}g.{size}gb", memory, count)
        for shape, size, memory, count in rows
    ]
    return (*plain, plain[0]._replace(kind=7, id=20, limit=1, name=f"{plain[0].name}+me"))


_A100_SMS, _HOPPER_SMS = (14, 14, 28, 42, 56, 98), (16, 26, 32, 60, 64, 132)
_A100_40 = _seven((5, 10, 10, 20, 20, 40), (4864, 9856, 9856, 19968, 19968, 40192), _A100_SMS)
_A100_80 = _seven((10, 20, 20, 40, 40, 80), (9728, 19968, 19968, 40192, 40192, 80896), _A100_SMS)
_H100 = _seven((10, 20, 20, 40, 40, 80), (9984, 20096, 20096, 40448, 40448, 81152), _HOPPER_SMS)
_H200 = _seven((18, 35, 35, 71, 71, 141), (16384, 33024, 33024, 71168, 71168, 143104), _HOPPER_SMS)
_B200 = _seven(
    (23, 45, 45, 90, 90, 180),
    (20992, 45312, 45312, 91648, 91648, 182784),
    (18, 30, 36, 72, 72, 148),
)
_A30 = (
    Profile(0, 14, 1, 4, 1, (0, 1, 2, 3), "1g.6gb", 5952, 14),
    Profile(7, 21, 1, 1, 1, (0, 1, 2, 3), "1g.6gb+me", 5952, 14),
    Profile(1, 5, 2, 2, 2, (0, 2), "2g.12gb", 11968, 28),
    Profile(8, 6, 2, 1, 2, (0, 2), "2g.12gb+me", 11968, 28),
    Profile(3, 0, 4, 1, 4, (0,), "4g.24gb", 24000, 56),
)
PASCAL, HOPPER = 4, 9

# The reserved amounts vary with the driver. Those of the T4, L40S, A100-40GB, H100 and B200 are
# from NVIDIA's captures of real nodes; the others are only plausible.
MODELS = {
    "p4": Model("Tesla P4", 7680, 74, PASCAL, (6, 1), 20),
    "v100": Model("Tesla V100-SXM2-16GB", 16384, 240, 5, (7, 0), 80, nvlink=True),
    "t4": Model("Tesla T4", 15360, 448, 6, (7, 5), 40),
    "a10": Model("NVIDIA A10", 23028, 436, 7, (8, 6), 72),
    "l4": Model("NVIDIA L4", 23034, 468, 8, (8, 9), 58),
    "l40s": Model("NVIDIA L40S", 46068, 609, 8, (8, 9), 142),
    "a30": Model("NVIDIA A30", 24576, 412, 7, (8, 0), 56, _A30),
    "a100-40gb": Model("NVIDIA A100-SXM4-40GB", 40960, 518, 7, (8, 0), 108, _A100_40, nvlink=True),
    "a100-80gb": Model("NVIDIA A100-SXM4-80GB", 81920, 868, 7, (8, 0), 108, _A100_80, nvlink=True),
    "h100": Model("NVIDIA H100 80GB HBM3", 81559, 480, HOPPER, (9, 0), 132, _H100, nvlink=True),
    "h200": Model("NVIDIA H200", 143771, 616, HOPPER, (9, 0), 132, _H200, nvlink=True),
    "b200": Model("NVIDIA B200", 183359, 728, 10, (10, 0), 148, _B200, nvlink=True),
}


def parse_gpus(text: str) -> list[tuple[str, bool]]:
    """`a100-40gb+mig:2,t4` gives each GPU's model, and whether it starts in MIG mode."""
    gpus = []
    for part in text.split(","):
        name, _, count = part.strip().partition(":")
        model = name.removesuffix("+mig")
        if model not in MODELS:
            raise ValueError(f"{name!r} is not a GPU model; choose from {', '.join(MODELS)}")
        if model != name and not MODELS[model].profiles:
            raise ValueError(f"{model} has no MIG mode")
        if not (count or "1").isdigit() or not 0 < int(count or 1) <= 16:
            raise ValueError(f"{part!r}: the count must be from 1 to 16")
        gpus += [(model, model != name)] * int(count or 1)
    if len(gpus) > 16:
        raise ValueError("a node holds at most 16 GPUs")
    return gpus
