pub mod api;
pub mod clock;
pub mod config;
pub mod document;
pub mod logging;
pub mod net;
