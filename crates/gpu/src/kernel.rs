//! The code that a launch runs.

use crate::shader::Shader;

/// Of every CUDA kernel but attention.
pub const CUDA_THREADS: usize = 256;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Kernel {
    Wgsl(Shader),
    Cuda(CudaKernel),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CudaKernel {
    /// As in `kernels.cu`.
    pub name: &'static str,
    pub threads: usize,
    /// Its dynamic shared memory. With the static, it is within the 99 KiB that RTX cards allow.
    pub shared_bytes: usize,
    /// A number whose meaning is the kernel's.
    pub argument: usize,
}

impl CudaKernel {
    pub fn new(name: &'static str) -> Self {
        Self { name, threads: CUDA_THREADS, shared_bytes: 0, argument: 0 }
    }

    pub fn with_argument(self, argument: usize) -> Self {
        Self { argument, ..self }
    }
}

impl Kernel {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Wgsl(shader) => shader.name(),
            Self::Cuda(kernel) => kernel.name,
        }
    }
}

impl From<Shader> for Kernel {
    fn from(shader: Shader) -> Self {
        Self::Wgsl(shader)
    }
}

impl From<CudaKernel> for Kernel {
    fn from(kernel: CudaKernel) -> Self {
        Self::Cuda(kernel)
    }
}
