//! Runs the kernels' work on libtorch's OpenMP threads. Those threads spin for a while after each
//! libtorch operator, so a separate thread pool would have to share the cores with them.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem::transmute;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::LazyLock;

use parking_lot::Mutex;

use crate::kernels::cpu::Kernels;

/// The function that each thread of a parallel region calls, with the region's data pointer.
type ThreadBody = extern "C" fn(*mut c_void);
/// `GOMP_parallel(body, data, threads, flags)`. Zero threads means the default number.
type GompParallel = unsafe extern "C" fn(ThreadBody, *mut c_void, c_uint, c_uint);
/// `omp_get_max_threads()`
type GetMaxThreads = unsafe extern "C" fn() -> c_int;

/// Entry points of the OpenMP runtime (libgomp) that libtorch has loaded.
struct OpenMp {
    parallel: GompParallel,
    max_threads: GetMaxThreads,
}

/// `None` in a process without libtorch, where all work is done on the calling thread.
static OPEN_MP: LazyLock<Option<OpenMp>> = LazyLock::new(OpenMp::find);

impl OpenMp {
    fn find() -> Option<Self> {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        // SAFETY: with `RTLD_NOLOAD`, this only looks up a library that is already loaded.
        let library = unsafe { libc::dlopen(c"libtorch_cpu.so".as_ptr(), flags) };
        if library.is_null() {
            return None;
        }

        let symbol = |name: &CStr| {
            // SAFETY: `library` is a valid handle, and `name` is a C string.
            let address = unsafe { libc::dlsym(library, name.as_ptr()) };
            (!address.is_null()).then_some(address)
        };
        let parallel = symbol(c"GOMP_parallel")?;
        let max_threads = symbol(c"omp_get_max_threads")?;

        // SAFETY: the two functions have these signatures in libgomp.
        unsafe {
            Some(Self {
                parallel: transmute::<*mut c_void, GompParallel>(parallel),
                max_threads: transmute::<*mut c_void, GetMaxThreads>(max_threads),
            })
        }
    }
}

/// The number of threads that [`in_parallel`] uses.
pub(crate) fn thread_count() -> usize {
    let Some(open_mp) = OPEN_MP.as_ref() else { return 1 };
    // SAFETY: the function has no arguments, and only reads a setting.
    let threads = unsafe { (open_mp.max_threads)() };
    threads.max(1) as usize
}

/// Calls [`Kernels::parallel_for`] with a closure that is always inlined. Only inlined code is
/// compiled with AVX-512 enabled, so any closure that uses `Lanes` should go through this macro.
macro_rules! parallel_for {
    ($kernels:expr, $pieces:expr, |$piece:pat_param| $work:block) => {
        $kernels.parallel_for(
            $pieces,
            #[inline(always)]
            |$piece| $work,
        )
    };
}
pub(crate) use parallel_for;

impl Kernels {
    /// Like [`in_parallel`], but calls `work` from a function that is compiled with AVX-512
    /// enabled.
    pub(crate) fn parallel_for<T>(
        self,
        pieces: impl Iterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
    ) {
        // SAFETY: `self` is the proof that the CPU has the instructions.
        in_parallel(pieces, |piece| unsafe { call_with_avx512(&work, piece) });
    }
}

/// Calls `work` on every piece, in any order. Each thread takes the next piece when it is free. A
/// panic in `work` is resumed on the calling thread.
pub(crate) fn in_parallel<T>(pieces: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    let is_single_piece = pieces.size_hint().1 == Some(1);
    let pieces = Mutex::new(pieces);
    let panic_payload = Mutex::new(None);

    // The lock is released before the work on the piece starts.
    let next_piece = || pieces.lock().next();
    let work_until_done = || {
        while let Some(piece) = next_piece() {
            work(piece);
        }
    };
    // A panic must not unwind into OpenMP's C code.
    let body = || {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(&work_until_done)) {
            *panic_payload.lock() = Some(payload);
        }
    };

    let body: &(dyn Fn() + Sync) = &body;
    match OPEN_MP.as_ref() {
        Some(open_mp) if !is_single_piece => {
            let data = (&raw const body).cast_mut().cast();
            // SAFETY: `data` is the pointer that `run_body` expects, and it stays valid because the
            // call returns only when all threads have finished.
            unsafe { (open_mp.parallel)(run_body, data, 0, 0) };
        }
        _ => body(),
    }

    if let Some(payload) = panic_payload.into_inner() {
        resume_unwind(payload);
    }
}

extern "C" fn run_body(data: *mut c_void) {
    // SAFETY: only `in_parallel` passes this function to OpenMP, with a pointer to such a
    // reference.
    let body = unsafe { *data.cast::<&(dyn Fn() + Sync)>() };
    body();
}

/// # Safety
/// The CPU must have the features that are enabled here.
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx512f,avx512bw,avx512dq,avx512bf16"))]
unsafe fn call_with_avx512<T>(work: &impl Fn(T), piece: T) {
    work(piece);
}
