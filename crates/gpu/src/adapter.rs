//! Lists the GPUs that wgpu finds through Vulkan, Metal and DirectX 12.

use wgpu::{Backends, CooperativeScalarType, DeviceType, Features};

pub(crate) const FOR_COOPERATIVE_MATRICES: Features =
    Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SUBGROUP).union(Features::SHADER_F16);

pub struct Adapter(pub(crate) wgpu::Adapter);

impl Adapter {
    /// The likeliest to be fastest comes first, and software renderers last.
    pub fn all() -> Vec<Self> {
        let backends = Backends::VULKAN | Backends::METAL | Backends::DX12;
        let options = wgpu::InstanceDescriptor::new_without_display_handle();
        let instance =
            wgpu::Instance::new(wgpu::InstanceDescriptor { backends, flags: wgpu::InstanceFlags::empty(), ..options });
        let mut all: Vec<_> = pollster::block_on(instance.enumerate_adapters(backends)).into_iter().map(Self).collect();
        all.sort_by_key(|adapter| match adapter.0.get_info().device_type {
            DeviceType::DiscreteGpu => 0,
            DeviceType::IntegratedGpu => 1,
            DeviceType::VirtualGpu | DeviceType::Other => 2,
            DeviceType::Cpu => 3,
        });
        all
    }

    pub fn name(&self) -> String {
        let info = self.0.get_info();
        format!("{} on {:?}", info.name, info.backend)
    }

    /// The driver's name and version, where it tells them.
    pub fn driver(&self) -> String {
        let info = self.0.get_info();
        format!("{} {}", info.driver, info.driver_info).trim().to_owned()
    }

    pub fn is_software(&self) -> bool {
        self.0.get_info().device_type == DeviceType::Cpu
    }

    /// The bytes of a card's own memory. `None` if it shares the machine's, or does not say.
    pub fn own_memory(&self) -> Option<usize> {
        if self.0.get_info().device_type == DeviceType::DiscreteGpu { self.largest_local_heap() } else { None }
    }

    #[cfg(target_vendor = "apple")]
    fn largest_local_heap(&self) -> Option<usize> {
        None
    }

    #[cfg(not(target_vendor = "apple"))]
    fn largest_local_heap(&self) -> Option<usize> {
        const DEVICE_LOCAL: u32 = 1;
        // SAFETY: the handles are only asked a question, while `self` keeps them alive.
        let memory = unsafe {
            let vulkan = self.0.as_hal::<wgpu::hal::api::Vulkan>()?;
            vulkan.shared_instance().raw_instance().get_physical_device_memory_properties(vulkan.raw_physical_device())
        };
        let heaps = memory.memory_heaps_as_slice().iter().filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0);
        heaps.map(|heap| heap.size as usize).max()
    }

    /// Whether it has 8 by 8 matrices of f16 with sums in f32.
    pub fn has_cooperative_matrices(&self) -> bool {
        let fits = |kind: wgpu::CooperativeMatrixProperties| {
            [kind.m_size, kind.n_size, kind.k_size] == [8; 3]
                && [kind.ab_type, kind.cr_type] == [CooperativeScalarType::F16, CooperativeScalarType::F32]
        };
        self.0.features().contains(FOR_COOPERATIVE_MATRICES)
            && self.0.cooperative_matrix_properties().into_iter().any(fits)
    }
}
