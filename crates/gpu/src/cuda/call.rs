//! A launch as the driver takes it.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::{self, CUDA_KERNEL_NODE_PARAMS, CUdeviceptr};

use super::card::Raw;
use super::memory::Allocation;
use super::queue::Queue;
use crate::kernel::CudaKernel;
use crate::stream::{Bindings, Call};

/// The longest of the kernels' structs of parameters is shorter than this.
const HEAD_WORDS: usize = 40;

pub struct Function {
    pub handle: Raw<sys::CUfunc_st>,
    pub kernel: CudaKernel,
}

pub struct Bound {
    /// It is never used again, as an address may be.
    number: u64,
    buffers: [CUdeviceptr; 5],
    /// The first parameters also go by value, which saves each block a trip to memory.
    head: [u32; HEAD_WORDS],
}

impl Bound {
    pub fn new(buffers: Bindings, params: &[u32]) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self {
            number: MADE.fetch_add(1, Ordering::Relaxed),
            buffers: buffers.map(|buffer| buffer.map_or(0, |buffer| buffer.handle.get::<Allocation>().start)),
            head: std::array::from_fn(|index| params.get(index).copied().unwrap_or(0)),
        }
    }
}

/// As `Launch` in `types.cuh`.
#[repr(C)]
struct Arguments {
    buffers: [CUdeviceptr; 5],
    first_y: u32,
    argument: u32,
}

/// Equal for two calls only if they are the same to the driver.
pub type Identity = [usize; 9];

pub fn identity(call: &Call) -> Identity {
    let (Function { handle, kernel }, [x, y, z]) = (call.kernel.get(), call.grid);
    let (bound, first_y) = (call.bindings.get::<Bound>().number as usize, call.first_y.unwrap_or(0));
    [handle.0.addr(), kernel.threads, kernel.shared_bytes, kernel.argument, bound, first_y, x, y, z]
}

/// The parameters that the description points to live only while `take` runs. The driver copies them.
pub fn described<T>(call: &Call, take: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> T) -> T {
    let (Function { handle, kernel }, &Bound { buffers, mut head, .. }) = (call.kernel.get(), call.bindings.get());
    let (first_y, [x, y, z]) = (call.first_y.unwrap_or(0) as u32, call.grid.map(|count| count as u32));
    let mut arguments = Arguments { buffers, first_y, argument: kernel.argument as u32 };
    let mut params = [(&raw mut arguments).cast(), head.as_mut_ptr().cast()];
    take(&CUDA_KERNEL_NODE_PARAMS {
        func: handle.0,
        gridDimX: x,
        gridDimY: y,
        gridDimZ: z,
        blockDimX: kernel.threads as u32,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: kernel.shared_bytes as u32,
        kernelParams: params.as_mut_ptr(),
        extra: null_mut(),
        kern: null_mut(),
        ctx: null_mut(),
    })
}

pub fn launch(queue: &Queue, call: &Call) {
    described(call, |it| {
        let ([x, y, z], threads) = ([it.gridDimX, it.gridDimY, it.gridDimZ], it.blockDimX);
        // SAFETY: every kernel has these two parameters. The plan keeps it within its buffers, which are freed only
        // after a wait.
        queue.enqueue(|stream| unsafe {
            sys::cuLaunchKernel(it.func, x, y, z, threads, 1, 1, it.sharedMemBytes, stream, it.kernelParams, it.extra)
        });
    });
}
