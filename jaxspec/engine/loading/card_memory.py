"""What is free on a GPU. JAX knows only its own part, and other programs may hold some."""

import contextlib
import ctypes

import jax


def free_on_card(device: jax.Device) -> int | None:
    """In bytes, from the driver. None if that cannot be asked."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with contextlib.suppress(OSError, AttributeError):
        ask = _ask_rocm if "rocm" in device.client.platform_version else _ask_cuda
        ask(device.local_hardware_id, ctypes.byref(free), ctypes.byref(total))
    return free.value if total.value else None


def _ask_cuda(ordinal: int, *answers: object) -> None:
    driver, card, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    if driver.cuDeviceGet(ctypes.byref(card), ordinal) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), card):
        return
    if not driver.cuCtxPushCurrent_v2(context):
        driver.cuMemGetInfo_v2(*answers)
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    driver.cuDevicePrimaryCtxRelease_v2(card)


def _ask_rocm(ordinal: int, *answers: object) -> None:
    runtime = ctypes.CDLL("libamdhip64.so.7")
    if not runtime.hipSetDevice(ordinal):
        runtime.hipMemGetInfo(*answers)
