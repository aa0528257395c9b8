//! The HTTP server.
//!
//! Internal to Dewar: this API may change in any release. The routes themselves are public.

mod anthropic;
mod app;
mod attachments;
mod body;
mod cache_misses;
mod call;
mod connections;
mod defaults;
mod error;
mod events;
mod fields;
mod foreign;
mod format;
mod gate;
mod generation;
mod json;
mod judging;
pub mod limits;
mod metrics;
mod opaque;
mod openai;
mod options;
mod page;
mod peers;
mod reading;
mod relaxed;
mod repetition;
mod request_log;
mod responses;
mod routes;
mod service;
mod status;
mod thinking;
mod warn;

pub use app::{App, Config};
pub use attachments::Attachments;
pub use connections::{listen, serve};
pub use defaults::Defaults;
pub use gate::{Access, SERVER_NAME, host_name, origin_name};
pub use peers::Peering;
pub use request_log::REQUEST_TARGET;
pub use routes::{ask, router};
pub use service::{Prepared, Service};
pub use status::{DeviceInfo, FfnSplit, ModelInfo, Summary};
