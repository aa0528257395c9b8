//! A SIGBUS handler for memory-mapped files. Reading past the end of a truncated file, or from a removed disk, would
//! kill the process. With the handler the read gives zeros and marks its `Source`, which the reader checks afterwards.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use crate::Source;

/// More than a process may have files open.
const MOST_MAPS: usize = 8192;

/// An entry in a lock-free table, because a signal handler cannot lock. It is taken while `mark` is set, and valid
/// while `end` is not zero.
struct MapEntry {
    mark: AtomicPtr<AtomicBool>,
    start: AtomicUsize,
    end: AtomicUsize,
}

static MAPS: [MapEntry; MOST_MAPS] =
    [const { MapEntry { mark: AtomicPtr::new(null_mut()), start: AtomicUsize::new(0), end: AtomicUsize::new(0) } };
        MOST_MAPS];
static EARLIER: OnceLock<libc::sigaction> = OnceLock::new();

/// Registers a map with the handler. It must be dropped before the map is.
pub struct Guard {
    entry: &'static MapEntry,
    /// Keeps the mark alive.
    _source: Source,
}

impl Guard {
    /// `None` if there are too many maps.
    pub fn new(map: &[u8], source: &Source) -> Option<Self> {
        EARLIER.get_or_init(install);
        let mark = std::ptr::from_ref(source.is_unreadable()).cast_mut();
        let entry = MAPS.iter().find(|entry| entry.mark.compare_exchange(null_mut(), mark, SeqCst, SeqCst).is_ok())?;
        entry.start.store(map.as_ptr_range().start.addr(), SeqCst);
        entry.end.store(map.as_ptr_range().end.addr(), SeqCst);
        Some(Self { entry, _source: source.clone() })
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.entry.end.store(0, SeqCst);
        self.entry.mark.store(null_mut(), SeqCst);
    }
}

/// Returns the action that it replaces.
fn install() -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` calls for.
    unsafe {
        let [mut ours, mut earlier]: [libc::sigaction; 2] = std::mem::zeroed();
        ours.sa_sigaction = handle as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &ours, &mut earlier);
        earlier
    }
}

/// When it returns, the read that failed is made again.
extern "C" fn handle(signal: libc::c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the system passes a valid `siginfo_t`.
    let address = unsafe { (*info).si_addr() }.addr();
    let holds = |entry: &'static MapEntry| {
        let (end, start) = (entry.end.load(SeqCst), entry.start.load(SeqCst));
        ((start..end).contains(&address) && entry.end.load(SeqCst) == end).then_some((entry, start, end - start))
    };
    if let Some((entry, start, len)) = MAPS.iter().find_map(holds) {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED;
        // SAFETY: this thread was reading the map, so the map and its guard are alive, and with them the mark. The new
        // pages replace just that map's, and are as readable. `mmap` is a bare system call, so a handler may make it.
        let zeros = unsafe {
            (*entry.mark.load(SeqCst)).store(true, SeqCst);
            libc::mmap(std::ptr::without_provenance_mut(start), len, libc::PROT_READ, flags, -1, 0)
        };
        if zeros != libc::MAP_FAILED {
            return;
        }
    }
    // SAFETY: the action is one that the system gave us, or zeros, which are the default. A handler may make the call.
    unsafe { libc::sigaction(signal, &EARLIER.get().copied().unwrap_or(std::mem::zeroed()), null_mut()) };
}
