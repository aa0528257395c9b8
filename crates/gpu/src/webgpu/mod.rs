//! Vulkan, Metal and DirectX 12, through wgpu.

mod adapter;
mod device;
mod fence;
mod stream;

pub use adapter::Adapter;
pub use device::Device;
pub use stream::WgpuStream;

/// The shaders that no plan names.
#[cfg(test)]
pub fn own_shaders() -> [crate::shader::Shader; 2] {
    [Device::subgroup_shader(), fence::Fence::shader()]
}
