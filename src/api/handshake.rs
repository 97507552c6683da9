//! TLS handshakes, and what they tell of the server.
//!
//! An API server resumes only the sessions of its own process, so a resumed session proves that it
//! has not restarted. A proxy that ends TLS in front of it proves nothing. The two differ in that an
//! API server asks every client for a certificate.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use model::source::Server;
use rustls::client::{ResolvesClientCert, Resumption};
use rustls::pki_types::ServerName;
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, ClientConnection, HandshakeKind, SignatureScheme};

use super::verifier::Verifier;

#[derive(Clone)]
pub struct Tls {
    pub config: Arc<ClientConfig>,
    pub name: ServerName<'static>,
    pub verifier: Arc<Verifier>,
}

/// The handshakes of one connection and its successors. They share their sessions with no other
/// connection, which might have met a newer server.
pub struct Handshakes {
    tls: Tls,
    identity: Arc<Identity>,
    /// A session whose ClientHello got no answer. Its ticket was the only one, so the next attempt
    /// sends the same bytes. Otherwise a balancer that accepts connections during an outage would
    /// cost us the proof.
    unanswered: Mutex<Option<(ClientConnection, Vec<u8>)>>,
}

/// The client's certificate, if any, and whether the server has asked for it.
#[derive(Debug)]
struct Identity {
    certificate: Arc<dyn ResolvesClientCert>,
    was_asked_for: AtomicBool,
}

impl Handshakes {
    pub fn new(tls: &Tls) -> Handshakes {
        let mut config = ClientConfig::clone(&tls.config);
        let certificate = config.client_auth_cert_resolver;
        let identity = Arc::new(Identity { certificate, was_asked_for: false.into() });
        config.client_auth_cert_resolver = identity.clone();
        // This is the smallest cache that keeps the sessions of one server.
        config.resumption = Resumption::in_memory_sessions(16);
        let tls = Tls { config: config.into(), ..tls.clone() };
        Handshakes { tls, identity, unanswered: None.into() }
    }

    /// Returns the session, and how its server compares with that of the handshake before.
    pub fn perform(
        &self,
        stream: &mut (impl Read + Write),
    ) -> io::Result<(ClientConnection, Server)> {
        let mut unanswered = self.unanswered.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut session, hello) = unanswered.take().map_or_else(|| self.begin(), Ok)?;
        let mut first_byte = [0];
        if let Err(error) =
            stream.write_all(&hello).and_then(|()| stream.read_exact(&mut first_byte))
        {
            *unanswered = Some((session, hello));
            return Err(error);
        }
        session.read_tls(&mut &first_byte[..])?;
        session.complete_io(stream)?;
        let was_resumed = session.handshake_kind() == Some(HandshakeKind::Resumed);
        if was_resumed {
            let chain = session.peer_certificates().unwrap_or_default();
            self.tls.verifier.verify_again(chain, &self.tls.name).map_err(io::Error::other)?;
        }
        let server = match self.identity.was_asked_for.load(Ordering::Relaxed) {
            true if was_resumed => Server::Same,
            true => Server::Other,
            false => Server::Unknown,
        };
        Ok((session, server))
    }

    fn begin(&self) -> io::Result<(ClientConnection, Vec<u8>)> {
        let (Tls { config, name, .. }, mut hello) = (self.tls.clone(), Vec::new());
        let mut session = ClientConnection::new(config, name).map_err(io::Error::other)?;
        while session.wants_write() {
            session.write_tls(&mut hello)?;
        }
        Ok((session, hello))
    }
}

impl ResolvesClientCert for Identity {
    fn resolve(&self, issuers: &[&[u8]], schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.was_asked_for.store(true, Ordering::Relaxed);
        self.certificate.resolve(issuers, schemes)
    }

    fn has_certs(&self) -> bool {
        self.certificate.has_certs()
    }
}
