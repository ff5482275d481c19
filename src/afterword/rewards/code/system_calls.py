"""The system calls that a sandbox refuses, as a seccomp filter that libseccomp compiles."""

import ctypes
import errno
import os
from functools import cache

_REFUSED = (
    # With one process, its limit on memory is the sandbox's. Linux exempts root from RLIMIT_NPROC.
    "fork vfork "
    # These hold memory outside that limit.
    "memfd_create memfd_secret shmget msgget semget mq_open inotify_init inotify_init1 "
    # No program needs these, and they reach other processes or much of the kernel.
    "socket unshare setns mount ptrace process_vm_readv process_vm_writev pidfd_getfd bpf "
    "io_uring_setup perf_event_open userfaultfd keyctl add_key request_key kill pidfd_send_signal"
)
_ALLOW, _ERRNO, _MASKED_EQUAL = 0x7FFF0000, 0x00050000, 7  # from seccomp.h
_CLONE_THREAD = 0x10000


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operation", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


@cache
def seccomp_filter() -> bytes:
    """Compile the filter for this machine. Raises OSError if libseccomp is missing or fails."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(_ALLOW))

    def refuse(name: str, error: int, when: _Comparison | None = None) -> None:
        number = library.seccomp_syscall_resolve_name(name.encode())
        comparisons = (1, ctypes.byref(when)) if when else (0, None)
        if library.seccomp_rule_add_array(rules, _ERRNO | error, number, *comparisons):
            raise OSError(f"libseccomp cannot refuse {name}, so it may be too old")

    for name in _REFUSED.split():
        refuse(name, errno.EPERM)
    refuse("clone", errno.EPERM, _Comparison(0, _MASKED_EQUAL, _CLONE_THREAD, 0))
    refuse("clone3", errno.ENOSYS)  # a filter cannot read its flags; libc then uses clone
    with os.fdopen(os.memfd_create("filter"), "rb") as file:
        if library.seccomp_export_bpf(rules, file.fileno()):
            raise OSError("libseccomp cannot write its filter")
        library.seccomp_release(rules)
        file.seek(0)
        return file.read()
