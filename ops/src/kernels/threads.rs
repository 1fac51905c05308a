//! Work on the threads of libtorch's OpenMP. Those spin for a while after each of its operators,
//! so threads of our own would have to share the cores with them.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::LazyLock;

use parking_lot::Mutex;

use crate::kernels::cpu::Kernels;

type Body = extern "C" fn(*mut c_void);
type Parallel = unsafe extern "C" fn(Body, *mut c_void, c_uint, c_uint);

struct OpenMp {
    parallel: Parallel,
    threads: unsafe extern "C" fn() -> c_int,
}

/// `None` in a process without libtorch, where all work is done on the calling thread.
static OPEN_MP: LazyLock<Option<OpenMp>> = LazyLock::new(|| {
    // SAFETY: nothing is loaded anew, and the two functions have these signatures in libgomp.
    unsafe {
        let library =
            libc::dlopen(c"libtorch_cpu.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let find = |name: &CStr| {
            (!library.is_null())
                .then(|| libc::dlsym(library, name.as_ptr()))
                .filter(|found| !found.is_null())
        };
        let functions = [find(c"GOMP_parallel")?, find(c"omp_get_max_threads")?];
        let (parallel, threads) = (functions[0], functions[1]);
        Some(OpenMp {
            parallel: std::mem::transmute::<*mut c_void, Parallel>(parallel),
            threads: std::mem::transmute::<*mut c_void, unsafe extern "C" fn() -> c_int>(threads),
        })
    }
});

pub(crate) fn thread_count() -> usize {
    // SAFETY: it takes nothing, and only reads a setting.
    OPEN_MP.as_ref().map_or(1, |open_mp| unsafe { (open_mp.threads)() }.max(1) as usize)
}

/// [`Kernels::each`] with its closure inlined, which compiles that with the CPU's instructions.
macro_rules! each {
    ($kernels:expr, $pieces:expr, |$piece:pat_param| $work:block) => {
        $kernels.each(
            $pieces,
            #[inline(always)]
            |$piece| $work,
        )
    };
}
pub(crate) use each;

impl Kernels {
    pub(crate) fn each<T>(self, pieces: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
        // SAFETY: `self` is the proof that the CPU has the instructions.
        in_parallel(pieces, |piece| unsafe { with_instructions(&work, piece) });
    }
}

/// Does `work` on each piece, in any order.
pub(crate) fn in_parallel<T>(pieces: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    let is_single = pieces.size_hint().1 == Some(1);
    let (pieces, panic) = (Mutex::new(pieces), Mutex::new(None));
    let body = || {
        let next = || pieces.lock().next();
        let all = || std::iter::from_fn(next).for_each(&work);
        if let Err(payload) = catch_unwind(AssertUnwindSafe(all)) {
            *panic.lock() = Some(payload);
        }
    };
    let body: &(dyn Fn() + Sync) = &body;
    match OPEN_MP.as_ref().filter(|_| !is_single) {
        // SAFETY: `run` is given what it expects, and this returns only once all threads have.
        Some(open_mp) => unsafe {
            (open_mp.parallel)(run, (&raw const body).cast_mut().cast(), 0, 0);
        },
        None => body(),
    }
    if let Some(payload) = panic.into_inner() {
        resume_unwind(payload);
    }
}

extern "C" fn run(body: *mut c_void) {
    // SAFETY: only `in_parallel` passes this on, with a pointer to such a reference.
    let body = unsafe { *body.cast::<&(dyn Fn() + Sync)>() };
    body();
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx512f,avx512bw,avx512dq,avx512bf16"))]
unsafe fn with_instructions<T>(work: &impl Fn(T), piece: T) {
    work(piece);
}
