//! The system calls that a session may make. All others fail with `EPERM`.
//!
//! Missing on purpose: sockets; new processes, threads and programs; signals to others and
//! `ptrace`; `prctl` and setting limits; shared memory, keyrings and file locks, which would carry
//! data between sessions; `chmod`, `chown`, `utime` and `xattr`, which Landlock does not govern.

use std::collections::BTreeMap;

use anyhow::Result;
use libc::*;
use seccompiler::SeccompCmpArgLen::{Dword, Qword};
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule};

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Memory
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_msync, SYS_mbind,
    // Open files
    SYS_read, SYS_readv, SYS_pread64, SYS_write, SYS_writev, SYS_pwrite64, SYS_lseek, SYS_close,
    SYS_close_range, SYS_dup, SYS_dup3, SYS_pipe2, SYS_fstat, SYS_ftruncate, SYS_getdents64,
    SYS_ppoll, SYS_pselect6, SYS_fsync,
    // Paths, under Landlock
    SYS_newfstatat, SYS_statx, SYS_faccessat, SYS_faccessat2, SYS_readlinkat, SYS_getcwd,
    SYS_chdir, SYS_mkdirat, SYS_unlinkat, SYS_renameat2,
    // Time
    SYS_clock_gettime, SYS_clock_getres, SYS_gettimeofday, SYS_nanosleep, SYS_clock_nanosleep,
    SYS_setitimer, SYS_getitimer, SYS_times, SYS_getrusage,
    // The process itself
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall,
    SYS_futex, SYS_sched_yield, SYS_sched_getaffinity, SYS_getrandom, SYS_getpid, SYS_getppid,
    SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_uname, SYS_sysinfo,
    SYS_exit, SYS_exit_group,
];

/// Older spellings of the calls above.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const ALLOWED_HERE: &[c_long] = &[
    SYS_stat, SYS_lstat, SYS_access, SYS_readlink, SYS_mkdir, SYS_rmdir, SYS_unlink, SYS_rename,
    SYS_renameat, SYS_dup2, SYS_pipe, SYS_poll, SYS_select, SYS_alarm, SYS_time,
];
#[cfg(not(target_arch = "x86_64"))]
const ALLOWED_HERE: &[c_long] = &[];

/// The filter as BPF, each instruction packed into one little-endian number.
pub(crate) fn filter() -> Result<Vec<u64>> {
    let mut rules: BTreeMap<i64, Vec<SeccompRule>> =
        ALLOWED.iter().chain(ALLOWED_HERE).map(|&call| (call, Vec::new())).collect();
    let any_of = |argument: u8, values: &[u64]| -> Result<Vec<SeccompRule>> {
        let rule =
            |&value| SeccompRule::new(vec![SeccompCondition::new(argument, Dword, Eq, value)?]);
        Ok(values.iter().map(rule).collect::<Result<_, _>>()?)
    };
    // Not F_SETOWN, which would have the kernel signal another process, and no locks.
    let commands = [F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_DUPFD_CLOEXEC].map(|c| c as u64);
    rules.insert(SYS_fcntl, any_of(1, &commands)?);
    rules.insert(SYS_ioctl, any_of(1, &[FIOCLEX, FIONCLEX, FIONBIO, TCGETS])?);
    // Limits can be read: the third argument holds the new ones.
    let reads_limits = SeccompCondition::new(2, Qword, Eq, 0)?;
    rules.insert(SYS_prlimit64, vec![SeccompRule::new(vec![reads_limits])?]);
    // Before Linux 6.2, Landlock lets O_TRUNC empty a file that is opened only for reading.
    let flags = |mask: c_int, value: c_int| {
        let condition = SeccompCondition::new(2, Dword, MaskedEq(mask as u64), value as u64)?;
        SeccompRule::new(vec![condition])
    };
    let opens = [flags(O_TRUNC, 0)?, flags(O_ACCMODE, O_WRONLY)?, flags(O_ACCMODE, O_RDWR)?];
    rules.insert(SYS_openat, opens.into());

    let refuse = SeccompAction::Errno(EPERM as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    let program: BpfProgram =
        SeccompFilter::new(rules, refuse, SeccompAction::Allow, architecture)?.try_into()?;
    let pack = |i: &seccompiler::sock_filter| {
        u64::from(i.code) | u64::from(i.jt) << 16 | u64::from(i.jf) << 24 | u64::from(i.k) << 32
    };
    Ok(program.iter().map(pack).collect())
}
