//! The seccomp filter, which lists the system calls that a session may make. Every other call fails
//! with `EPERM`.
//!
//! These are missing on purpose:
//! - sockets
//! - new processes, threads and programs
//! - signals to other processes, and `ptrace`
//! - `prctl`, and changing resource limits
//! - shared memory, keyrings and file locks, which could carry data between sessions
//! - `chmod`, `chown`, `utime` and `xattr`, which Landlock does not govern

use std::collections::BTreeMap;

use anyhow::Result;
use libc::*;
use seccompiler::SeccompCmpArgLen::{Dword, Qword};
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule};

/// The calls that are allowed with any arguments.
#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Memory
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_msync, SYS_mbind,
    // Open files
    SYS_read, SYS_readv, SYS_pread64, SYS_write, SYS_writev, SYS_pwrite64, SYS_lseek, SYS_close,
    SYS_close_range, SYS_dup, SYS_dup3, SYS_pipe2, SYS_fstat, SYS_ftruncate, SYS_getdents64,
    SYS_ppoll, SYS_pselect6, SYS_fsync,
    // Paths, which Landlock or bubblewrap restricts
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

/// Older forms of the calls in [`ALLOWED`], which newer architectures lack.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const ALLOWED_LEGACY: &[c_long] = &[
    SYS_stat, SYS_lstat, SYS_access, SYS_readlink, SYS_mkdir, SYS_rmdir, SYS_unlink, SYS_rename,
    SYS_renameat, SYS_dup2, SYS_pipe, SYS_poll, SYS_select, SYS_alarm, SYS_time,
];
#[cfg(not(target_arch = "x86_64"))]
const ALLOWED_LEGACY: &[c_long] = &[];

/// The filter as a BPF program, with each instruction packed into one little-endian number.
pub(crate) fn filter() -> Result<Vec<u64>> {
    // A call with no rules is always allowed. A call with rules is allowed if any rule matches.
    let mut rules: BTreeMap<i64, Vec<SeccompRule>> =
        ALLOWED.iter().chain(ALLOWED_LEGACY).map(|&call| (call, Vec::new())).collect();
    rules.insert(SYS_fcntl, fcntl_rules()?);
    rules.insert(SYS_ioctl, command_rules(&[FIOCLEX, FIONCLEX, FIONBIO, TCGETS])?);
    rules.insert(SYS_prlimit64, prlimit_rules()?);
    rules.insert(SYS_openat, openat_rules()?);

    let refuse = SeccompAction::Errno(EPERM as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, refuse, SeccompAction::Allow, architecture)?;
    let program: BpfProgram = filter.try_into()?;
    Ok(program.iter().map(pack_instruction).collect())
}

/// Leaves out file locks, and `F_SETOWN`, which would make the kernel signal another process.
fn fcntl_rules() -> Result<Vec<SeccompRule>> {
    let commands = [F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_DUPFD_CLOEXEC];
    command_rules(&commands.map(|command| command as u64))
}

/// Allows `fcntl` or `ioctl` with one of these commands.
fn command_rules(commands: &[u64]) -> Result<Vec<SeccompRule>> {
    const COMMAND_ARGUMENT: u8 = 1;
    let mut rules = Vec::new();
    for &command in commands {
        let is_command = SeccompCondition::new(COMMAND_ARGUMENT, Dword, Eq, command)?;
        rules.push(SeccompRule::new(vec![is_command])?);
    }
    Ok(rules)
}

/// Allows reading a resource limit, but not setting one: the pointer to the new limit must be null.
fn prlimit_rules() -> Result<Vec<SeccompRule>> {
    const NEW_LIMIT_ARGUMENT: u8 = 2;
    let only_reads = SeccompCondition::new(NEW_LIMIT_ARGUMENT, Qword, Eq, 0)?;
    Ok(vec![SeccompRule::new(vec![only_reads])?])
}

/// Allows `O_TRUNC` only when a file is opened for writing. Before Linux 6.2, Landlock lets that
/// flag empty a file that is opened only for reading.
fn openat_rules() -> Result<Vec<SeccompRule>> {
    const FLAGS_ARGUMENT: u8 = 2;
    let masked_flags_equal = |mask: c_int, value: c_int| {
        let comparison = MaskedEq(mask as u64);
        let condition = SeccompCondition::new(FLAGS_ARGUMENT, Dword, comparison, value as u64)?;
        SeccompRule::new(vec![condition])
    };
    Ok(vec![
        masked_flags_equal(O_TRUNC, 0)?,
        masked_flags_equal(O_ACCMODE, O_WRONLY)?,
        masked_flags_equal(O_ACCMODE, O_RDWR)?,
    ])
}

/// The bytes of the kernel's `struct sock_filter`, as one number.
fn pack_instruction(instruction: &seccompiler::sock_filter) -> u64 {
    u64::from(instruction.code)
        | u64::from(instruction.jt) << 16
        | u64::from(instruction.jf) << 24
        | u64::from(instruction.k) << 32
}
