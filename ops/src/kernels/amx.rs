//! The product on Intel's matrix units, whose CPUs are slow at AVX-512's bf16 instructions. Rust's
//! intrinsics for them are unstable, and the compiler never uses the tile registers itself.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use crate::kernels::cpu::Bf16;

/// A tile has up to 16 rows of 64 bytes: 16 sums, or 32 numbers in bf16.
const TILE_ROWS: usize = 16;
const TILE_COLUMNS: usize = 16;
pub(crate) const TILE_DEPTH: usize = 32;

/// Proof that this process may use them.
#[derive(Clone, Copy)]
pub(crate) struct Amx(());

/// What `ldtilecfg` reads.
#[repr(C, align(64))]
struct Shapes {
    palette: [u8; 16],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Amx {
    #[inline(always)]
    pub(crate) fn detect() -> Option<Self> {
        static IS_THERE: LazyLock<bool> = LazyLock::new(|| {
            const BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
            const REQUEST_PERMISSION: libc::c_long = 0x1023;
            const TILE_DATA: libc::c_long = 18;
            __cpuid_count(7, 0).edx & BF16_AND_TILE == BF16_AND_TILE
                // SAFETY: it only has Linux save these registers for the process's threads.
                && unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) } == 0
        });
        IS_THERE.then_some(Self(()))
    }

    /// As `product::multiply`, for a depth in whole tiles and a width in pairs of them.
    pub(crate) fn multiply<const ADD: bool>(
        self,
        rows: usize,
        (out, out_stride): (&mut [f32], usize),
        (left, left_stride): (&[Bf16], usize),
        (right, width): (&[Bf16], usize),
    ) {
        let depth = right.len() / width;
        assert!(depth.is_multiple_of(TILE_DEPTH) && width.is_multiple_of(2 * TILE_COLUMNS));
        let Some(last) = rows.checked_sub(1) else { return };
        assert!(last * out_stride + width <= out.len() && last * left_stride + depth <= left.len());
        let mut configured = 0;
        for row in (0..rows).step_by(TILE_ROWS) {
            let height = TILE_ROWS.min(rows - row);
            if std::mem::replace(&mut configured, height) != height {
                self.configure(height as u8);
            }
            for column in (0..width).step_by(2 * TILE_COLUMNS) {
                // SAFETY: the tiles have `height` rows, and by the assertions all lie in the slices.
                unsafe {
                    two_tiles::<ADD>(
                        (out.as_mut_ptr().add(row * out_stride + column), out_stride),
                        (left.as_ptr().add(row * left_stride), left_stride),
                        (right.as_ptr().add(2 * column), width),
                        depth,
                    );
                }
            }
        }
        // SAFETY: `self` is the proof that the CPU has the instruction.
        unsafe { asm!("tilerelease", options(nostack, nomem)) };
    }

    /// Tiles 0 and 1 hold sums, 2 the left factor, and 3 and 4 the right. libtorch uses them too,
    /// so no shapes last from one product to the next.
    fn configure(self, height: u8) {
        let mut shapes = Shapes { palette: [0; 16], row_bytes: [0; 16], rows: [0; 16] };
        shapes.palette[0] = 1;
        shapes.row_bytes[..5].fill(64);
        shapes.rows[..3].fill(height);
        shapes.rows[3..5].fill(TILE_ROWS as u8);
        // SAFETY: these are valid shapes, and `self` is the proof that the CPU has the instruction.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &shapes, options(nostack, readonly)) };
    }
}

/// Two tiles of sums side by side.
///
/// # Safety
/// The tiles must be configured, and every row that they read or write must be valid.
#[inline(always)]
unsafe fn two_tiles<const ADD: bool>(
    (out, out_stride): (*mut f32, usize),
    (left, left_stride): (*const Bf16, usize),
    (right, width): (*const Bf16, usize),
    depth: usize,
) {
    // SAFETY: by the caller's promise.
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
        for at in (0..depth).step_by(TILE_DEPTH) {
            asm!(
                "tileloadd tmm2, [{left} + {stride} * 2]",
                "tileloadd tmm3, [{right} + {width} * 4]",
                "tdpbf16ps tmm0, tmm2, tmm3",
                "tileloadd tmm4, [{right} + {width} * 4 + 64]",
                "tdpbf16ps tmm1, tmm2, tmm4",
                left = in(reg) left.add(at),
                stride = in(reg) left_stride,
                right = in(reg) right.add(at * width),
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
