"""The CPU kernels touch nothing past a tensor's end: here, that is a page which nobody may."""

from support import run_python

SCRIPT = """
import ctypes, mmap, torch, qat
from qat import Cast, wire
from qat_kernels.functional import quantize
from qat_kernels.ops import packing

allocate, protect = torch.Tensor.new_empty, ctypes.CDLL(None).mprotect

def fenced(like):
    size = -(-like.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    room = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert protect(ctypes.c_void_p(room.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return room[size - like.nbytes : size].view(like.dtype).view(like.shape)

def new_empty(self, *shape, **options):
    like = allocate(self, *shape, **options)
    return fenced(like) if like.numel() else like

torch.Tensor.new_empty = new_empty
torch.empty_like = lambda x, **options: fenced(x) if not options else x.to("meta")
casts = [
    Cast("int4", "tensor", "e8m0"),
    Cast("int2", 4, "e8m0"),
    Cast.preset("mxfp6"),
    Cast.preset("nvfp4", rounding="stochastic"),
    Cast.preset("fp8_row"),
]
codecs = [wire.MX4(6), wire.MX4(), wire.PaddedFP8Rowwise(), wire.FP8Rowwise(), wire.BF16()]
for length in (1, 9, 17, 33, 47, 1025):
    x = torch.randn(2, 16, length).bfloat16()
    x = fenced(x).copy_(x)
    for cast in casts:
        data = packing.pack_stack(x, cast.key, torch.tensor(1), None, None, "cpu")
        packing.unpack_stack(data, cast.key, 16, length, x.dtype, "cpu")
    for cast in casts[3:]:
        quantize(x, cast), quantize(x, cast, 1), quantize(x, cast.replace(hadamard=16), 1)
    for codec in codecs:
        assert torch.equal(codec(x), codec.restore(codec.encode(x), length, x.dtype, False))
"""


def test_short_vectors_stop_at_the_end_of_each_tensor():
    run_python("-c", SCRIPT)
