//! The scheduler and the caches, without a model and on a clock that the test advances.

mod caching;
mod disk;
mod drafting;
mod rig;
mod scheduling;
mod windows;
