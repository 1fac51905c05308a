//! The bf16 matrix product on AMX, Intel's matrix units. CPUs that have AMX are slow at AVX-512's
//! bf16 instructions.
//!
//! The code is inline assembly because Rust's AMX intrinsics are unstable. The compiler never uses
//! the tile registers itself, so they keep their contents from one `asm!` block to the next.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use crate::kernels::cpu::Bf16;
use crate::kernels::layout::{Paired, Strided, StridedMut};

/// A tile register has up to 16 rows of 64 bytes.
const TILE_ROWS: usize = 16;
/// The fp32 sums in one row of a tile.
const TILE_COLUMNS: usize = 16;
/// The bf16 numbers in one row of a tile.
pub(crate) const TILE_DEPTH: usize = 32;

/// Proof that the CPU has AMX, and that this process may use it.
#[derive(Clone, Copy)]
pub(crate) struct Amx(());

/// The shapes of the tile registers, in the layout that `ldtilecfg` reads.
#[repr(C, align(64))]
struct TileConfig {
    palette: [u8; 16],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Amx {
    #[inline(always)]
    pub(crate) fn detect() -> Option<Self> {
        static IS_AVAILABLE: LazyLock<bool> =
            LazyLock::new(|| cpu_has_amx() && request_permission());
        IS_AVAILABLE.then_some(Self(()))
    }

    /// Sets `rows` rows of `out` to `left @ right`, or with `ADD` adds the product to them. The
    /// depth must be a whole number of tiles, and the width a whole number of pairs of tiles.
    pub(crate) fn multiply<const ADD: bool>(
        self,
        rows: usize,
        out: StridedMut,
        left: Strided,
        right: Paired,
    ) {
        let width = right.width;
        let depth = right.data.len() / width;
        assert!(depth.is_multiple_of(TILE_DEPTH) && width.is_multiple_of(2 * TILE_COLUMNS));
        let Some(last_row) = rows.checked_sub(1) else { return };
        assert!(last_row * out.stride + width <= out.data.len());
        assert!(last_row * left.stride + depth <= left.data.len());

        let mut configured_height = 0;
        for row in (0..rows).step_by(TILE_ROWS) {
            let height = TILE_ROWS.min(rows - row);
            if height != configured_height {
                self.configure(height as u8);
                configured_height = height;
            }
            for column in (0..width).step_by(2 * TILE_COLUMNS) {
                // SAFETY: the tiles have `height` rows, and by the assertions above all those rows
                // lie inside the slices.
                unsafe {
                    multiply_two_tiles::<ADD>(
                        out.data.as_mut_ptr().add(row * out.stride + column),
                        out.stride,
                        left.data.as_ptr().add(row * left.stride),
                        left.stride,
                        right.data.as_ptr().add(2 * column),
                        width,
                        depth,
                    );
                }
            }
        }
        // SAFETY: `self` is the proof that the CPU has the instruction.
        unsafe { asm!("tilerelease", options(nostack, nomem)) };
    }

    /// Sets the shapes of the tiles: tiles 0 and 1 hold sums, tile 2 the left factor, and tiles 3
    /// and 4 the right factor. libtorch uses the tiles too, so every product must configure them.
    fn configure(self, height: u8) {
        let mut config = TileConfig { palette: [0; 16], row_bytes: [0; 16], rows: [0; 16] };
        config.palette[0] = 1;
        config.row_bytes[..5].fill(64);
        config.rows[..3].fill(height);
        config.rows[3..5].fill(TILE_ROWS as u8);
        // SAFETY: the shapes are valid, and `self` is the proof that the CPU has the instruction.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(nostack, readonly)) };
    }
}

fn cpu_has_amx() -> bool {
    const AMX_BF16_AND_AMX_TILE: u32 = 1 << 22 | 1 << 24;
    __cpuid_count(7, 0).edx & AMX_BF16_AND_AMX_TILE == AMX_BF16_AND_AMX_TILE
}

/// Asks Linux to let this process use the tile registers, and returns whether it may.
fn request_permission() -> bool {
    const REQUEST_PERMISSION: libc::c_long = 0x1023;
    const TILE_DATA: libc::c_long = 18;
    // SAFETY: the call only makes Linux save the tile registers for this process's threads.
    unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0 }
}

/// Computes two tiles of the result side by side, over the whole depth. `right` points into a
/// [`Paired`] matrix that is `width` wide.
///
/// # Safety
/// The tiles must be configured, and every row that they read or write must be valid.
#[inline(always)]
unsafe fn multiply_two_tiles<const ADD: bool>(
    out: *mut f32,
    out_stride: usize,
    left: *const Bf16,
    left_stride: usize,
    right: *const Bf16,
    width: usize,
    depth: usize,
) {
    // SAFETY: the caller guarantees the configuration and the pointers.
    unsafe {
        if ADD {
            asm!(
                "tileloadd tmm0, [{out} + {stride} * 4]",
                "tileloadd tmm1, [{out} + {stride} * 4 + 64]",
                out = in(reg) out,
                stride = in(reg) out_stride,
                options(nostack, readonly),
            );
        } else {
            asm!("tilezero tmm0", "tilezero tmm1", options(nostack, nomem));
        }
        for offset in (0..depth).step_by(TILE_DEPTH) {
            asm!(
                "tileloadd tmm2, [{left} + {stride} * 2]",
                "tileloadd tmm3, [{right} + {width} * 4]",
                "tdpbf16ps tmm0, tmm2, tmm3",
                "tileloadd tmm4, [{right} + {width} * 4 + 64]",
                "tdpbf16ps tmm1, tmm2, tmm4",
                left = in(reg) left.add(offset),
                stride = in(reg) left_stride,
                right = in(reg) right.add(offset * width),
                width = in(reg) width,
                options(nostack, readonly),
            );
        }
        asm!(
            "tilestored [{out} + {stride} * 4], tmm0",
            "tilestored [{out} + {stride} * 4 + 64], tmm1",
            out = in(reg) out,
            stride = in(reg) out_stride,
            options(nostack),
        );
    }
}
