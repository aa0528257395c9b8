//! The HTTP server.
//!
//! Internal to Dewar: this API may change in any release. The routes themselves are public.

mod access;
mod admission;
mod anthropic;
mod app;
mod attachments;
mod body;
mod cache_misses;
mod connections;
mod defaults;
mod error;
mod fields;
mod format;
mod generation;
mod json;
mod judging;
pub mod limits;
mod metrics;
mod middleware;
mod model_info;
mod opaque;
mod openai;
mod options;
mod page;
mod peering;
mod proxy;
mod reading;
mod relaxed;
mod repetition;
mod request_log;
mod response_store;
mod responses;
mod routes;
mod service;
mod sse;
mod status;
mod thinking;
mod unsupported_fields;
mod warn;

pub use access::{Access, host_name, origin_name};
pub use app::{App, Config};
pub use attachments::Attachments;
pub use connections::{listen, serve};
pub use defaults::Defaults;
pub use middleware::SERVER_NAME;
pub use model_info::{DeviceInfo, FfnSplit, ModelInfo, Summary};
pub use peering::Peering;
pub use request_log::REQUEST_TARGET;
pub use routes::{ask, router};
pub use service::{Prepared, Service};
