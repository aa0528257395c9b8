//! A card, its primary context, and the kernels in it.

use std::ffi::{CStr, CString};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
use dewar_program::StepError;

use crate::health::failed;
use crate::traits::Memory;

/// The PTX is of version 8.0, which came with CUDA 12.0, and needs Ampere's int8 MMA.
const LEAST_DRIVER: i32 = 12_000;
const LEAST_CAPABILITY: i32 = 8;

pub fn checked(result: CUresult) -> Result<(), CUresult> {
    if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(result) }
}

/// For a call that writes its result through a pointer.
pub fn written<T>(mut out: T, call: impl FnOnce(*mut T) -> CUresult) -> Result<T, CUresult> {
    checked(call(&raw mut out)).map(|()| out)
}

pub fn describe(error: CUresult) -> String {
    format!("CUDA reported {error:?}")
}

/// One of the driver's opaque handles.
pub struct Raw<T>(pub *mut T);

// SAFETY: the driver's calls may be made from any thread, and nothing here looks behind the pointer. Graphs are the
// exception, and one is changed only by the thread that makes it.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Raw<T> {}

pub struct Context {
    device: sys::CUdevice,
    handle: Raw<sys::CUctx_st>,
}

impl Context {
    /// Makes a call that needs a context. Any thread may be the caller, so it is bound each time.
    pub fn call(&self, call: impl FnOnce() -> CUresult) -> CUresult {
        // SAFETY: the context is retained while `self` lives.
        checked(unsafe { sys::cuCtxSetCurrent(self.handle.0) }).err().unwrap_or_else(call)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and all that was made in it holds `self`.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

pub struct Card {
    pub name: String,
    pub driver: String,
    /// A driver that runs on the CPU has none.
    pub multiprocessors: i32,
    device: sys::CUdevice,
    is_integrated: bool,
    /// A context takes time and memory, so it is made only when one is needed.
    context: OnceLock<Result<Arc<Context>, CUresult>>,
}

impl Card {
    /// The cards that can run the PTX. The log says why any other cannot.
    pub fn all() -> Vec<Self> {
        // SAFETY: loading NVIDIA's library runs only its own set-up.
        if !unsafe { sys::is_culib_present() } {
            return Vec::new();
        }
        let mut cards = Self::list().unwrap_or_else(|error| {
            if error != CUresult::CUDA_ERROR_NO_DEVICE {
                tracing::info!("CUDA is not used, since its driver reported {error:?}.");
            }
            Vec::new()
        });
        cards.sort_by_cached_key(|card| match card.memory() {
            Memory::Own { budget, .. } => std::cmp::Reverse(budget),
            Memory::Shared { .. } => std::cmp::Reverse(None),
        });
        cards
    }

    fn list() -> Result<Vec<Self>, CUresult> {
        // SAFETY: the library is there, and each pointer is to a live value of its type.
        let (version, count) = unsafe {
            checked(sys::cuInit(0))?;
            (written(0, |out| sys::cuDriverGetVersion(out))?, written(0, |out| sys::cuDeviceGetCount(out))?)
        };
        let driver = format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
        if version < LEAST_DRIVER {
            tracing::info!("CUDA is not used, since the driver has {driver}; install version 525 or later.");
            return Ok(Vec::new());
        }
        let mut cards = Vec::new();
        for ordinal in 0..count {
            let mut name = [0_u8; 256];
            // SAFETY: the driver is initialized, and the name's length is its buffer's.
            let device = unsafe {
                let device = written(0, |out| sys::cuDeviceGet(out, ordinal))?;
                checked(sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device)).map(|()| device)?
            };
            // SAFETY: the driver gave this device.
            let attribute = |which| written(0, |out| unsafe { sys::cuDeviceGetAttribute(out, which, device) });
            let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
            if attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? < LEAST_CAPABILITY {
                tracing::info!("CUDA is not used for {name}, since it is older than Ampere; Vulkan can run it.");
                continue;
            }
            let is_integrated = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
            let multiprocessors = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
            cards.push(Self {
                name,
                driver: driver.clone(),
                multiprocessors,
                device,
                is_integrated,
                context: OnceLock::new(),
            });
        }
        Ok(cards)
    }

    fn context(&self) -> Result<Arc<Context>, CUresult> {
        let retain = || {
            // SAFETY: the driver gave this device.
            let handle = written(null_mut(), |out| unsafe { sys::cuDevicePrimaryCtxRetain(out, self.device) })?;
            Ok(Arc::new(Context { device: self.device, handle: Raw(handle) }))
        };
        self.context.get_or_init(retain).clone()
    }

    /// A card that gives no context has none.
    pub fn memory(&self) -> Memory {
        let (mut free, mut size) = (0, 0);
        // SAFETY: both pointers are to live values.
        let _ = self.context().map(|context| context.call(|| unsafe { sys::cuMemGetInfo_v2(&mut free, &mut size) }));
        if self.is_integrated {
            Memory::Shared { budget: Some(size) }
        } else {
            Memory::Own { size, budget: Some(free) }
        }
    }
}

pub struct Module {
    pub context: Arc<Context>,
    handle: Raw<sys::CUmod_st>,
}

impl Module {
    /// The driver compiles the PTX the first time, and keeps the result in a cache of its own.
    pub fn load(card: &Card) -> Result<Self, StepError> {
        let context = card.context().map_err(|error| failed(describe(error)))?;
        // SAFETY: the PTX ends with a NUL.
        let load = |out| context.call(|| unsafe { sys::cuModuleLoadData(out, super::PTX.as_ptr().cast()) });
        let handle = written(null_mut(), load).map_err(|error| failed(describe(error)))?;
        Ok(Self { context, handle: Raw(handle) })
    }

    /// It lasts as long as the module.
    pub fn function(&self, name: &str) -> Result<sys::CUfunction, CUresult> {
        let name = CString::new(name).expect("a kernel's name has no NUL");
        // SAFETY: the module is loaded, and the name ends with a NUL.
        let get = |out| self.context.call(|| unsafe { sys::cuModuleGetFunction(out, self.handle.0, name.as_ptr()) });
        written(null_mut(), get)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: every queue holds its module until its work is done.
        self.context.call(|| unsafe { sys::cuModuleUnload(self.handle.0) });
    }
}
