//! The whole product, on the very small models under `tests/fixtures`.

mod access;
mod api;
mod audit;
mod bad_files;
#[cfg(unix)]
mod bundles;
mod caches;
mod catalog;
mod command_line;
mod drafters;
mod drafting;
mod exactness;
mod failures;
mod families;
mod gpu;
mod imports;
mod infill;
mod judging;
mod launchers;
mod log;
mod mock_hub;
mod models;
mod other_stores;
#[cfg(unix)]
mod packed;
mod pipelines;
mod pooling;
mod project;
mod pulling;
mod replies;
mod several_models;
mod steering;
mod streaming;
mod support;
mod tensors;
mod terminal;
mod vision;
