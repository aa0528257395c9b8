//! The whole product, on the very small models under `tests/fixtures`.

mod api;
mod bad_files;
mod command_line;
mod exactness;
mod families;
mod support;
