"""The devices that a run is planned for, which need not be here."""

import dataclasses
import os
import re
from dataclasses import dataclass

import torch

from qat_recipes.run import precision
from qat_recipes.run.trainer import make_trainer, states_precision
from qat_recipes.tasks import Settings

GIB = 2**30
# The rest is for the CUDA context, the collectives' buffers and the allocator's gaps.
USABLE_SHARE = 0.9


@dataclass(frozen=True)
class Machine:
    """One node.

    Attributes:
        device_memory: The bytes of each device. CPU processes share the node's.
        host_memory: The node's bytes, if they are known.
        precision: Lightning's name for the one that the run would have.
    """

    is_gpu: bool
    device_memory: int
    host_memory: int | None
    precision: str

    @property
    def is_mixed(self) -> bool:
        """Whether products are in 16 bits."""
        return "16" in self.precision


def machine_for(settings: Settings, device_memory: str | None) -> tuple[Machine, Settings]:
    """That of the stated `device_memory`, or else this one; and settings that a CPU can check."""
    given = settings.trainer
    if device_memory is None:
        try:
            trainer = make_trainer(settings)
        except ValueError as error:
            hint = "; to plan for other devices, give --device-memory"
            raise ValueError(f"{error}{hint if 'GPU' in str(error).upper() else ''}") from None
        device, host = trainer.strategy.root_device, _host_memory()
        is_gpu, has_bf16 = device.type == "cuda", precision.has_bf16(device)
        devices = trainer.num_devices
        memory = torch.cuda.mem_get_info(device)[1] if is_gpu else host // devices
    else:
        memory, host, devices = _bytes(device_memory), None, _count(given.get("devices", 1))
        is_gpu = has_bf16 = given.get("accelerator") != "cpu"
    on_cpu = given | {"accelerator": "cpu", "devices": devices}
    if name := re.fullmatch(r"16(-mixed|-true)?", str(given.get("precision"))):
        on_cpu["precision"] = f"bf16{name[1] or '-mixed'}"  # which takes as much memory
    elif has_bf16 and not states_precision(given):
        on_cpu["precision"] = "bf16-mixed"
    settings = dataclasses.replace(settings, trainer=on_cpu)
    shown = name[0] if name else make_trainer(settings).precision
    return Machine(is_gpu, memory, host, str(shown)), settings


def _bytes(text: str) -> int:
    """A maker's GB is a GiB."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(gb|gib)?", text.strip().lower())
    if found is None or not float(found[1]):
        raise ValueError(f"device_memory must be a size in GB, such as 80 or 80GB; got {text!r}")
    return int(float(found[1]) * GIB)


def _count(devices: object) -> int:
    if isinstance(devices, str) and "," in devices:
        devices = [index for index in devices.split(",") if index.strip()]
    if isinstance(devices, list):
        return len(devices)
    if not str(devices).isdecimal():
        raise ValueError(f"with --device-memory, trainer.devices must be a number; got {devices!r}")
    return int(str(devices))


def _host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
