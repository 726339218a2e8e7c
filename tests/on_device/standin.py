"""A stand-in for a CUDA or MPS device: it computes on the CPU, and refuses what the real one refuses.

    device = standin.install("cuda")  # or "mps"; this lasts for the process
    with standin.counting() as counts:
        generate.main(["--device", "cuda"])

It refuses mixed devices, `.numpy()`, the CPU's random generators, float64 on MPS, and any transfer while a CUDA graph
is captured. As CUDA it also applies CUDA's autocast, replays graphs without running Python again, and refuses one
kind of attention that the real device gets silently wrong.

The project sees `device.type == "cuda"` or `"mps"`, and so takes its real branches. Only `pick_device` is wrapped.
To torch the device is a backend of its own, called "standin", so code must pass devices and not their names.

It cannot show speed, memory use, the numerics of real kernels, an operator that MPS lacks, a race between streams,
NCCL, or a second device. Dynamo cannot trace its tensors, so `torch.compile` does nothing here, and the code that
inductor and Triton would generate is never run. Its counts are of torch's operators, and a real device may launch
several kernels for one of them.
"""

import ctypes
import functools
import gc
import re
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from support import devices

from standin_counts import count_attention, count_launch, count_read, count_upload
from standin_counts import counting as counting

NAME = "standin"
aten = torch.ops.aten
real_device_type = torch.device.type.__get__
COPIES = {aten.copy_, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # the indices may be on the host
# The host needs a value from these, or the size of their result.
WAITING = {aten._local_scalar_dense, aten.bincount, aten.nonzero, aten.equal, aten.masked_select, aten._unique2}
# A real device has one kernel for each of these, which torch would take apart for a backend that it does not know.
FUSED = {aten.scaled_dot_product_attention, aten.rms_norm}

# `tape` is a list while a graph is captured. torch drops a library's kernels once nothing refers to the library.
state = SimpleNamespace(kind=None, tape=None, libraries=[])

# ---- Tensors and operators ---------------------------------------------------------------------


def map_tensors(function, tree):
    """As torch's own `tree_map_only`, which is several times slower."""
    if isinstance(tree, (list, tuple)):
        return type(tree)([map_tensors(function, branch) for branch in tree])
    if isinstance(tree, dict):
        return {key: map_tensors(function, branch) for key, branch in tree.items()}
    return function(tree) if isinstance(tree, torch.Tensor) else tree


def tensors_in(tree):
    found = []
    map_tensors(found.append, tree)
    return found


class DeviceTensor(torch.Tensor):
    """It has no memory of its own. Its numbers are in `inner`, a tensor on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        if state.kind == "mps" and inner.dtype in (torch.float64, torch.complex128):
            raise TypeError("the MPS framework doesn't support float64")
        layout = inner.shape, inner.stride(), inner.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=f"{NAME}:0")
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})

    @property
    def is_cuda(self):
        return asking_code_sees() == "cuda"

    @property
    def is_mps(self):
        return asking_code_sees() == "mps"

    def numpy(self, force=False):
        if not force:
            raise TypeError(f"can't convert {state.kind}:0 device type tensor to numpy. Use Tensor.cpu()")
        return self.detach().cpu().numpy()

    # torch does the rest without an operator, straight from a tensor's memory.

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch._C.TensorBase.data.__set__(self, other)
        self.inner = other.inner

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.inner.data_ptr()

    def __repr__(self):
        return f"DeviceTensor({self.inner})"

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        return self.detach().clone()


def unwrapped(tensor):
    return tensor.inner if isinstance(tensor, DeviceTensor) else tensor


def is_standin(device):
    return isinstance(device, torch.device) and real_device_type(device) == NAME


class EveryOperator(TorchDispatchMode):
    """Also catches the operators that are given no tensor of ours, such as `torch.zeros(3, device=device)`."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is traced here, and hiding from Dynamo would slow every operator

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


@functools.cache
def is_made_of_others(op):
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU") and op.overloadpacket not in FUSED


def dispatch(op, args, kwargs):
    """Check one operator, count it, and run it on the CPU."""
    tensors, packet, destination = tensors_in((args, kwargs)), op.overloadpacket, kwargs.get("device")
    from_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    if not from_device and not any(map(is_standin, (destination, *args))):
        return op(*args, **kwargs)
    if is_made_of_others(op):  # inference mode hands over `to`, `linear` and the like whole
        with EveryOperator():
            return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    to_device = is_standin(destination) if destination else from_device
    source = args[0] if packet is aten._to_copy else None
    if packet is aten.copy_:
        to_device, source = isinstance(args[0], DeviceTensor), args[1]
    if packet in COPIES and not to_device:
        transfer(count_read, source.nbytes)
    elif packet in COPIES and not isinstance(source, DeviceTensor):
        transfer(count_upload)
    elif to_device:
        check_devices(op, args, kwargs, tensors if from_device else [])
        count_operator(op, args, kwargs)

    inner_args, inner_kwargs = map_tensors(unwrapped, (args, kwargs))
    if destination:
        inner_kwargs["device"] = torch.device("cpu")
    result = op(*inner_args, **inner_kwargs)
    if state.tape is not None and not op.is_view:
        state.tape.append((op, inner_args, inner_kwargs, result))
    return wrapped(op, args, kwargs, result) if to_device else result


def transfer(count, *size):
    """A graph cannot hold a transfer, as the host takes no part in a replay."""
    if state.tape is not None:
        raise RuntimeError("operation not permitted when stream is capturing")
    count(*size)


def check_devices(op, args, kwargs, tensors):
    """A tensor on the host may take part only as a single number, or as indices."""
    if op.overloadpacket in INDEXING:
        tensors = tensors_in([args[0], *args[2:]])
    for tensor in tensors:
        written = op._schema.is_mutable and tensor is args[0]
        if not isinstance(tensor, DeviceTensor) and (tensor.ndim or written):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {state.kind}:0 and cpu")
    if kwargs.get("generator"):  # the stand-in has no generators of its own
        raise RuntimeError(f"Expected a '{state.kind}' device type for generator but found 'cpu'")


def check_attention(query, key, value, attn_mask=None, *_, **options):
    """CUDA's memory-efficient kernel takes queries in blocks of 32 or 64, and has a shortcut for a block of one."""
    shared = key.size(1) > 1 and key.stride(1) == value.stride(1) == 0
    if state.kind == "cuda" and attn_mask is not None and shared and query.size(2) > 1 and query.size(2) % 32 == 1:
        raise RuntimeError("CUDA would give the last query the first row of the mask")


def count_operator(op, args, kwargs):
    packet = op.overloadpacket
    if packet in WAITING:
        transfer(count_read, 8)
    if packet in INDEXING:
        for index in tensors_in(args[1]):
            if not isinstance(index, DeviceTensor):
                transfer(count_upload)
            elif index.dtype == torch.bool:  # how many it picks decides a shape
                transfer(count_read, 8)
    if packet is aten.scaled_dot_product_attention:
        check_attention(*args, **kwargs)
        count_attention(*args, **kwargs)
    only_describes = op.is_view or torch.Tag.inplace_view in op.tags or "empty" in packet.__name__
    if not only_describes and packet not in (aten._unsafe_view, aten._local_scalar_dense):
        count_launch(packet.__name__)


def wrapped(op, args, kwargs, result):
    """The result as the device's own tensors. An operator that works in place gives back the tensor it was given."""
    if op._schema.is_mutable and "out" not in kwargs and torch.Tag.inplace_view not in op.tags:
        return args[0] if op._schema.returns else None
    # A view is an inference tensor only if its base is one.
    with torch.inference_mode(args[0].is_inference() if op.is_view else torch.is_inference_mode_enabled()):
        result = map_tensors(DeviceTensor, result)
        return return_and_correct_aliasing(op, args, kwargs, result) if op._schema.is_mutable else result


# ---- CUDA's graphs and autocast ----------------------------------------------------------------


class Graph:
    """Replays the very operators on the very tensors that it recorded, so a value that Python chose stays as it was."""

    def replay(self):
        count_launch("replay")
        for op, args, kwargs, result in self.tape:
            for old, new in zip(tensors_in(result), tensors_in(op(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def capture(graph, stream=None):
    graph.tape = state.tape = []
    try:
        yield
    finally:
        state.tape = None


def autocast_operators(macro):
    """One of the lists by which CUDA autocasts, from torch's own header."""
    header = Path(torch.__file__).with_name("include").joinpath("ATen", "autocast_mode.h").read_text()
    listing = header.split(f"AT_FORALL_{macro}(_)")[1].split("\n\n")[0]
    for name, overload in re.findall(r"\b_\((\w+)(?:, (\w+))?\)", listing):
        yield getattr(getattr(aten, name), overload or "default")


def run_in(dtype, op, *args, **kwargs):
    def cast(tensor):
        eligible = is_standin(tensor.device) and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype(NAME)) if eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        args, kwargs = map_tensors(cast, (args, kwargs))
        return op(*args, **kwargs)


def imitate_cuda():
    for macro, dtype in [("LOWER_PRECISION_FP", None), ("FP32", torch.float32), ("FP32_SET_OPT_DTYPE", torch.float32)]:
        for op in autocast_operators(macro):
            library("aten").impl(op, functools.partial(run_in, dtype, op), "AutocastPrivateUse1")
    library("_").fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

    def nothing(*args):
        """All work is done by the time an operator returns, so there is nothing to wait for."""

    def stream(device=None):
        return SimpleNamespace(wait_stream=nothing)

    def properties(device=None):
        return SimpleNamespace(name="Stand-in", total_memory=2**33, major=8, minor=0)

    def is_bf16_supported(including_emulation=True):
        return True

    cuda = torch.cuda
    cuda.Stream, cuda.default_stream, cuda.stream, cuda.synchronize = stream, stream, nullcontext, nothing
    cuda.CUDAGraph, cuda.graph, cuda.device = Graph, capture, nullcontext
    cuda.get_device_properties, cuda.is_bf16_supported = properties, is_bf16_supported
    torch.backends.cuda.preferred_blas_library = nothing


# ---- Installing --------------------------------------------------------------------------------


def library(namespace):
    state.libraries.append(torch.library.Library(namespace, "IMPL"))
    return state.libraries[-1]


def asking_code_sees():
    """The device's type, for our caller's caller. If torch saw "cuda", it would call a missing driver."""
    module = sys._getframe(2).f_globals.get("__name__", "")
    return NAME if module.partition(".")[0] == "torch" else state.kind


def disguise_device_type():
    """torch lets no backend be named "cuda" or "mps", so `device.type` itself has to be replaced."""
    real_autocast = torch.autocast.__init__

    def device_type(device):
        name = real_device_type(device)
        return asking_code_sees() if name == NAME else name

    # A class written in C refuses `setattr`. This reaches the dictionary behind its read-only view.
    gc.get_referents(torch.device.__dict__)[0]["type"] = property(device_type)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.device))

    @functools.wraps(real_autocast)
    def autocast(self, device_type, *args, **kwargs):
        real_autocast(self, NAME if device_type == state.kind else device_type, *args, **kwargs)

    torch.autocast.__init__ = autocast


def register_backend():
    class Backend(_DummyBackendModule):
        def get_amp_supported_dtype(self):
            return [torch.bfloat16, torch.float16]

    _setup_privateuseone_for_python_backend(NAME, Backend())
    torch.autograd.set_multithreading_enabled(False)  # a backend written in Python has no thread for backward passes
    torch.compiler.set_stance("force_eager")
    real_tensor, attend = torch.tensor, aten.scaled_dot_product_attention.default

    def tensor(data, device=None, **options):
        """The real one fills the device's memory without an operator."""
        if is_standin(device):
            return real_tensor(data, **options).to(device)
        return real_tensor(data, device=device, **options)

    def attend_with_gradients(*args, **kwargs):
        """Outside inference mode, autograd takes attention apart before `dispatch` sees it."""
        count_attention(*args, **kwargs)
        return attend.decompose(*args, **kwargs)

    torch.tensor = tensor
    library("aten").impl(attend, attend_with_gradients, "AutogradPrivateUse1")
    EveryOperator().__enter__()


def keep_parameters_when_moved():
    """To a real device, `Module.to` moves each parameter in place. For a tensor subclass it would make new ones."""
    real_apply = torch.nn.Module._apply

    def apply(module, function, recurse=True):
        before = dict(module._parameters)
        real_apply(module, function, recurse)
        for name, parameter in before.items():
            if module._parameters[name] is not parameter:
                torch.utils.swap_tensors(parameter, module._parameters[name])
                module._parameters[name] = parameter
        return module

    torch.nn.Module._apply = apply


def offer_to_the_project(device):
    """The project's own `pick_device` runs, and only its answer is exchanged for the stand-in."""
    real_pick_device, backend = devices.pick_device, torch.cuda if state.kind == "cuda" else torch.backends.mps

    def device_count():
        return int(asking_code_sees() == state.kind)

    def pick_device(name="auto"):
        picked = real_pick_device(state.kind if str(name) == str(device) else name)
        return device if picked.type == state.kind else picked

    backend.is_available = backend.device_count = device_count
    for module in list(sys.modules.values()):  # some have imported it by name already
        if getattr(module, "__dict__", {}).get("pick_device") is real_pick_device:
            module.pick_device = pick_device


def install(kind):
    """Returns the device, which `--device cuda` or `--device mps` then picks. It cannot be undone."""
    assert kind in ("cuda", "mps") and state.kind is None, "a process has one stand-in, for cuda or for mps"
    state.kind = kind
    register_backend()
    disguise_device_type()
    keep_parameters_when_moved()
    if kind == "cuda":
        imitate_cuda()
    offer_to_the_project(device := torch.device(NAME, 0))
    return device
