//! Lists the GPUs that wgpu finds through Vulkan, Metal and DirectX 12.

use wgpu::{Backends, CooperativeScalarType, DeviceType, Features};

use crate::traits::Memory;

pub(crate) const FOR_COOPERATIVE_MATRICES: Features =
    Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SUBGROUP).union(Features::SHADER_F16);

pub struct Adapter(pub(crate) wgpu::Adapter);

impl Adapter {
    /// Cards come first, by their free memory, and software renderers last.
    pub fn all() -> Vec<Self> {
        let backends = Backends::VULKAN | Backends::METAL | Backends::DX12;
        let options = wgpu::InstanceDescriptor::new_without_display_handle();
        let instance =
            wgpu::Instance::new(wgpu::InstanceDescriptor { backends, flags: wgpu::InstanceFlags::empty(), ..options });
        let mut all: Vec<_> = pollster::block_on(instance.enumerate_adapters(backends)).into_iter().map(Self).collect();
        all.sort_by_cached_key(|adapter| {
            let kind = match adapter.0.get_info().device_type {
                DeviceType::DiscreteGpu => 0,
                DeviceType::IntegratedGpu => 1,
                DeviceType::VirtualGpu | DeviceType::Other => 2,
                DeviceType::Cpu => 3,
            };
            let room = if let Memory::Own { size, budget } = adapter.memory() { budget.unwrap_or(size) } else { 0 };
            (kind, std::cmp::Reverse(room))
        });
        all
    }

    pub fn name(&self) -> String {
        format!("{} on {}", self.0.get_info().name, self.api())
    }

    pub fn api(&self) -> String {
        format!("{:?}", self.0.get_info().backend)
    }

    /// The driver's name and version, where it tells them.
    pub fn driver(&self) -> String {
        let info = self.0.get_info();
        format!("{} {}", info.driver, info.driver_info).trim().to_owned()
    }

    pub fn is_software(&self) -> bool {
        self.0.get_info().device_type == DeviceType::Cpu
    }

    /// Its maker's PCI id.
    pub fn vendor(&self) -> u32 {
        self.0.get_info().vendor
    }

    pub fn memory(&self) -> Memory {
        let is_card = self.0.get_info().device_type == DeviceType::DiscreteGpu;
        self.ask_driver(is_card).unwrap_or(Memory::Shared { budget: None })
    }

    #[cfg(target_vendor = "apple")]
    fn ask_driver(&self, is_card: bool) -> Option<Memory> {
        use objc2_metal::MTLDevice;
        // SAFETY: the handle is only asked a question, while `self` keeps it alive.
        let metal = unsafe { self.0.as_hal::<wgpu::hal::api::Metal>() }?;
        let size = metal.raw_device().recommendedMaxWorkingSetSize() as usize;
        Some(if is_card { Memory::Own { size, budget: None } } else { Memory::Shared { budget: Some(size) } })
    }

    #[cfg(not(target_vendor = "apple"))]
    fn ask_driver(&self, is_card: bool) -> Option<Memory> {
        use ash::vk;
        // SAFETY: the handles are only asked questions, while `self` keeps them alive.
        let vulkan = unsafe { self.0.as_hal::<wgpu::hal::api::Vulkan>() }?;
        let (instance, device) = (vulkan.shared_instance(), vulkan.raw_physical_device());
        // SAFETY: as above.
        let memory = unsafe { instance.raw_instance().get_physical_device_memory_properties(device) };
        let heaps = memory.memory_heaps_as_slice().iter();
        if !is_card {
            // Its budget would follow the machine's free memory, which passes.
            return Some(Memory::Shared { budget: Some(heaps.map(|heap| heap.size as usize).sum()) });
        }
        let local = heaps.enumerate().filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        let (index, heap) = local.max_by_key(|(_, heap)| heap.size)?;
        let abilities = vulkan.physical_device_capabilities();
        let version = instance.instance_api_version().min(abilities.properties().api_version);
        let has_budget = version >= vk::API_VERSION_1_1 && abilities.supports_extension(ash::ext::memory_budget::NAME);
        let budget = has_budget.then(|| {
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            // SAFETY: as above. Vulkan 1.1 has the call, and the device has the extension.
            unsafe { instance.raw_instance().get_physical_device_memory_properties2(device, &mut properties) };
            budget.heap_budget[index].saturating_sub(budget.heap_usage[index]) as usize
        });
        Some(Memory::Own { size: heap.size as usize, budget })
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
