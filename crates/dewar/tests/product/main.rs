//! The whole product, on the very small models under `tests/fixtures`.

mod access;
mod api;
mod bad_files;
#[cfg(unix)]
mod caches;
mod command_line;
mod drafters;
mod drafting;
mod exactness;
mod families;
mod judging;
mod launchers;
mod models;
mod steering;
mod support;
mod tensors;
