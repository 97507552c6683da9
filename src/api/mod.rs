//! Where the objects come from: an API server, a file, or the snapshot.

mod access_error;
pub mod certificates;
pub mod client;
pub mod credentials;
pub mod event_series;
pub mod events;
pub mod file;
pub mod kubeconfig;
mod last_change;
mod link;
mod peer;
mod proxy;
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
