//! Cancellation: lets rendering and tokenizing stop once the client has left.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use crate::Error;

thread_local! {
    static WAITER: RefCell<Option<Weak<()>>> = const { RefCell::new(None) };
}

/// Held by whoever waits. Dropping it abandons the work.
#[derive(Default)]
pub struct Waiter(Arc<()>);

impl Waiter {
    /// `work`, such that on its thread `check_waiter` fails once this waiter is gone.
    pub fn watch<T, F: FnOnce() -> T>(&self, work: F) -> impl FnOnce() -> T + use<T, F> {
        struct Leave;
        impl Drop for Leave {
            fn drop(&mut self) {
                WAITER.set(None);
            }
        }
        let waiter = Arc::downgrade(&self.0);
        move || {
            let _leave = (WAITER.set(Some(waiter)), Leave);
            work()
        }
    }
}

pub fn check_waiter() -> Result<(), Error> {
    let has_left = WAITER.with_borrow(|waiter| waiter.as_ref().is_some_and(|waiter| waiter.strong_count() == 0));
    if has_left { Err(Error::Abandoned) } else { Ok(()) }
}
