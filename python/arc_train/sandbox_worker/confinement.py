"""The steps by which a newly forked session gives up its rights. None of them can be undone."""

import ctypes
import os
import resource
import signal
from typing import TypedDict

# Constants from the Linux headers.
PR_SET_PDEATHSIG = 1
PR_SET_SECCOMP = 22
PR_SET_NO_NEW_PRIVS = 38
SECCOMP_MODE_FILTER = 2
SYS_LANDLOCK_RESTRICT_SELF = 446  # the same number on every architecture
CAPABILITY_VERSION_3 = 0x20080522
CLONE_NEWNS = 0x20000
MS_NOSUID = 2
MS_NODEV = 4

MAX_OPEN_FILES = 64
# A mounted scratch folder may hold one file for each block of its size.
BLOCK_BYTES = 4096

libc = ctypes.CDLL(None, use_errno=True)


class Limits(TypedDict):
    """The arguments of a fork request, from `sandbox/src/process.rs`."""

    # The only folder that the session may write to.
    scratch: str
    # Under bubblewrap, the session mounts a tmpfs as its scratch folder.
    mounts_scratch: bool
    memory_bytes: int
    # The largest size of one file, and the size of a mounted scratch folder.
    file_bytes: int
    # A BPF program with one number for each instruction. It is empty if isolation is off.
    seccomp: list[int]


def confine(limits: Limits, landlock_rulesets: list[int], parent_pid: int) -> None:
    die_with_parent(parent_pid)
    enter_scratch(limits)

    lower_limit(resource.RLIMIT_AS, limits["memory_bytes"])
    lower_limit(resource.RLIMIT_FSIZE, limits["file_bytes"])
    lower_limit(resource.RLIMIT_NOFILE, MAX_OPEN_FILES)
    lower_limit(resource.RLIMIT_CORE, 0)

    is_isolated = bool(limits["seccomp"])
    if not is_isolated:
        return

    drop_capabilities()
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    for ruleset in landlock_rulesets:
        apply_landlock(ruleset)
    # The filter comes last, because it forbids the system calls of the steps above.
    apply_seccomp(limits["seccomp"])


def die_with_parent(parent_pid: int) -> None:
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # A parent that died before the call above sends no signal.
    if os.getppid() != parent_pid:
        raise OSError("the parent process has died")


def enter_scratch(limits: Limits) -> None:
    folder = limits["scratch"]
    if limits["mounts_scratch"]:
        mount_private_tmpfs(folder, limits["file_bytes"])

    os.chdir(folder)
    os.environ["HOME"] = folder
    os.environ["TMPDIR"] = folder


def mount_private_tmpfs(folder: str, size_bytes: int) -> None:
    raise_on_failure("unshare", libc.unshare(CLONE_NEWNS))

    options = f"size={size_bytes},nr_inodes={size_bytes // BLOCK_BYTES}".encode()
    flags = ctypes.c_ulong(MS_NOSUID | MS_NODEV)
    raise_on_failure("mount", libc.mount(b"tmpfs", folder.encode(), b"tmpfs", flags, options))


def lower_limit(kind: int, limit: int) -> None:
    """Sets the soft and the hard limit. An inherited limit that is already lower is kept."""
    _, inherited = resource.getrlimit(kind)
    if inherited != resource.RLIM_INFINITY:
        limit = min(limit, inherited)
    resource.setrlimit(kind, (limit, limit))


def drop_capabilities() -> None:
    """A session that runs as root keeps its user id, but none of root's capabilities."""
    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3)
    no_capabilities = (ctypes.c_uint32 * 6)()
    raise_on_failure("capset", libc.capset(header, no_capabilities))


def apply_landlock(ruleset: int) -> None:
    arguments = map(ctypes.c_long, (SYS_LANDLOCK_RESTRICT_SELF, ruleset, 0))
    raise_on_failure("Landlock", libc.syscall(*arguments))


def apply_seccomp(packed_instructions: list[int]) -> None:
    instructions = (ctypes.c_uint64 * len(packed_instructions))(*packed_instructions)
    # The kernel's `struct sock_fprog`: a length and a pointer.
    program = (ctypes.c_uint64 * 2)(len(instructions), ctypes.addressof(instructions))
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(program))


def prctl(option: int, first: int, second: int = 0) -> None:
    arguments = map(ctypes.c_ulong, (first, second, 0, 0))
    raise_on_failure(f"prctl {option}", libc.prctl(option, *arguments))


def raise_on_failure(call_name: str, result: int) -> None:
    if result != 0:
        raise OSError(f"{call_name}: {os.strerror(ctypes.get_errno())}")
