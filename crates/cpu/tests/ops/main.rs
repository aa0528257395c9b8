//! Each op on each tier that this CPU has, against the reference executor.
//!
//! Inputs are chosen to lose nothing in 8-bit blocks or in f16, so only the order of float sums differs.

mod attention;
mod linear;
mod recurrent;
mod rows;
mod support;
mod tiers;
