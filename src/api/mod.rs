//! Where the objects come from: an API server, a file, or the snapshot.

mod access_error;
pub mod certificates;
pub mod client;
mod connect;
pub mod credentials;
pub mod event_series;
pub mod events;
pub mod file;
mod handshake;
pub mod kubeconfig;
mod list;
mod peer;
mod proxy;
pub mod request_counts;
mod resolver;
mod resource;
pub mod snapshot;
pub mod stream;
mod tls;
mod transport;
mod url;
mod verifier;
pub mod watch;
pub mod wire;
pub mod x509;

pub use access_error::AccessError;
pub use resource::Resource;
