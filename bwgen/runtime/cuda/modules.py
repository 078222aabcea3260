"""A compiled kernel, loaded on one GPU."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int, c_uint, c_void_p
from dataclasses import dataclass
from functools import cache
from math import prod
from weakref import WeakKeyDictionary

from bwgen.errors import DeviceError
from bwgen.ir.launch import Launch
from bwgen.isa.targets import CLUSTER_CTAS
from bwgen.runtime.cuda.driver import Gpu, api, call, check, native
from bwgen.runtime.launchable import Launchable

_CLUSTER, _PROGRAMMATIC_SERIALIZATION, _PREFERRED_CLUSTER = 4, 6, 11  # CUlaunchAttributeID


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint), ("padding", c_uint), ("value", c_uint * 16))


class Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


@dataclass(frozen=True)
class Loaded:
    function: int
    resident: int  # clusters


_loaded: WeakKeyDictionary[Launchable, dict[Gpu, Loaded]] = WeakKeyDictionary()


def load(compiled: Launchable, gpu: Gpu) -> Loaded:
    known = _loaded.setdefault(compiled, {})
    if gpu not in known:
        with gpu.current():
            function = _function(gpu, compiled.cubin, compiled.launch.entry)
            _allow(function, compiled.launch)
            known[gpu] = Loaded(function, _resident(gpu, function, compiled.launch))
    return known[gpu]


def config_of(launch: Launch, grid: tuple[int, int]) -> Config:
    attributes: dict[int, tuple[int, ...]] = {_PROGRAMMATIC_SERIALIZATION: (int(launch.starts_early),)}
    if launch.fallback_cluster:
        attributes |= {_CLUSTER: (*launch.fallback_cluster, 1), _PREFERRED_CLUSTER: (*launch.cluster, 1)}
    elif prod(launch.cluster) > 1:
        attributes[_CLUSTER] = (*launch.cluster, 1)
    return _config(launch, grid, attributes)


def _config(launch: Launch, grid: tuple[int, int], attributes: dict[int, tuple[int, ...]]) -> Config:
    array = (_Attribute * len(attributes))(
        *(_Attribute(name, 0, value) for name, value in attributes.items())
    )
    return Config((*grid, 1), (launch.threads, 1, 1), launch.shared_bytes, None, array, len(array))


@cache
def _function(gpu: Gpu, cubin: bytes, entry: str) -> int:
    """Its module is never unloaded, since a graph may launch it at any time."""
    return int(call("cuModuleGetFunction", call("cuModuleLoadData", cubin), entry.encode()))


def _allow(function: int, launch: Launch) -> None:
    names = api().CUfunction_attribute
    call(
        "cuFuncSetAttribute",
        function,
        names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        launch.shared_bytes,
    )
    if prod(launch.cluster) > CLUSTER_CTAS:
        call("cuFuncSetAttribute", function, names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)


def _resident(gpu: Gpu, function: int, launch: Launch) -> int:
    """A cluster lies within one GPC, so some SMs may be left over."""
    if prod(launch.cluster) == 1:
        return gpu.sms
    config, clusters = _config(launch, launch.cluster, {_CLUSTER: (*launch.cluster, 1)}), c_int()
    status = native("cuOccupancyMaxActiveClusters")(byref(clusters), c_void_p(function), byref(config))
    check(status, "cuOccupancyMaxActiveClusters")
    if not clusters:
        raise DeviceError(
            f"{gpu} has no room for a cluster of {prod(launch.cluster)} CTAs of this kernel",
            code="cluster",
            fix="choose a smaller `cluster`",
        )
    return min(clusters.value, gpu.sms // prod(launch.cluster))
