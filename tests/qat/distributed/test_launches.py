"""How many kernels the collectives launch on the Triton back end, among pretended ranks."""

from types import SimpleNamespace

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import qat
from qat import Cast, wire
from qat.distributed import all_gather, all_to_all, ddp, register_ddp_hook, sync_amax
from qat_kernels import functional
from qat_kernels.triton.launch import Launcher

# The launches for a bucket that divides by the ranks, and for one that does not. Two collectives
# come on top.
HOOK_LAUNCHES = {
    "mxfp8": (5, 5),
    "mxfp4": (5, 5),
    "nvfp4": (7, 7),
    "fp8": (7, 7),
    "fp8_row": (7, 7),
    Cast.preset("mxfp4", rounding="stochastic"): (6, 6),
    Cast.preset("nvfp4", rounding="stochastic"): (8, 8),
    wire.FP8Rowwise(): (6, 7),
    wire.PaddedFP8Rowwise(): (6, 7),
    wire.MX4(): (6, 7),
    wire.MX4(scale_rounding="stochastic"): (7, 8),
    wire.BF16(): (6, 7),
}
_NO_KERNEL = {"empty", "empty_like", "new_empty", "_unsafe_view"}


class Launches(TorchDispatchMode):
    """Each torch operator that touches memory, within our operators too, and each Triton launch."""

    def __init__(self):
        super().__init__()
        self.kernels, self.collectives = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.namespace == "qat":
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
        assert name not in ("_local_scalar_dense", "nonzero"), "this waits for the device"
        if func.namespace == "c10d":
            self.collectives.append(name)
        elif not func.is_view and name not in _NO_KERNEL:
            self.kernels.append(name)
        return func(*args, **kwargs)


@pytest.fixture
def launches(monkeypatch):
    found = Launches()
    monkeypatch.setattr(functional, "CPU_BACKEND", "triton")
    monkeypatch.setattr(Launcher, "__call__", lambda *_: found.kernels.append("triton"))
    return found


@pytest.fixture(params=[8, 64])
def ranks(request):
    dist.init_process_group("fake", rank=0, world_size=request.param, store=FakeStore())
    yield request.param
    dist.destroy_process_group()


@pytest.mark.parametrize("divides", [True, False])
@pytest.mark.parametrize("cast", HOOK_LAUNCHES, ids=str)
def test_the_ddp_hook(cast, divides, ranks, launches, monkeypatch):
    def gather_rows(*arguments, real=ddp.gather_rows, **options):
        # The fake group's future has no value. NCCL's holds the output.
        (data, _), future = real(*arguments, **options), torch.futures.Future()
        future.set_result([data.view(-1)])
        return data, SimpleNamespace(get_future=lambda: future)

    def register(model, state, hook, real=DistributedDataParallel.register_comm_hook):
        def counted(state, bucket):
            launches.kernels.clear()
            launches.collectives.clear()
            with launches:
                return hook(state, bucket)

        real(model, state, counted)

    monkeypatch.setattr(ddp, "gather_rows", gather_rows)
    monkeypatch.setattr(DistributedDataParallel, "register_comm_hook", register)
    length = ranks * 2**15 + (0 if divides else 3)
    model = DistributedDataParallel(nn.Linear(length, 1, bias=False), init_sync=False)
    register_ddp_hook(model, cast)
    for _ in range(2):
        model(torch.ones(length)).backward()
    assert len(launches.kernels) == HOOK_LAUNCHES[cast][not divides], launches.kernels
    assert len(launches.collectives) == 2


@pytest.mark.parametrize(("cast", "each_way"), [("mxfp4", 2), ("nvfp4", 4), (wire.MX4(), 2)])
@pytest.mark.parametrize("collective", [all_gather, all_to_all])
def test_equal_pieces(collective, cast, each_way, ranks, launches):
    x = torch.ones(8 * ranks, 4096, requires_grad=True)
    grad = torch.ones(len(x) * (ranks if collective is all_gather else 1), 4096)
    with launches:
        torch.autograd.grad(collective(x, cast, backward_cast=cast), x, grad)
    sums = collective is all_gather
    assert len(launches.kernels) == 2 * each_way + sums, launches.kernels
    assert len(launches.collectives) == 2


def test_sync_amax(ranks, launches):
    model = qat.prepare(nn.Sequential(*(nn.Linear(32, 32) for _ in range(20))), "fp8")
    with launches:
        sync_amax(model)
    assert launches.kernels == ["cat", "split_with_sizes_copy"]
    assert len(launches.collectives) == 1
