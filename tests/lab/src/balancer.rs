//! A TCP load balancer on the node, in front of the API server.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// The flag that sends a proxy through the balancer.
pub const THROUGH_BALANCER: &str = "--master=https://127.0.0.1:8443";

#[derive(Default)]
pub struct Balancer {
    connections: Mutex<Vec<Arc<Connection>>>,
    has_no_server: AtomicBool,
    turned_away: AtomicUsize,
}

struct Connection {
    client: TcpStream,
    server: TcpStream,
    is_frozen: AtomicBool,
    is_closed: AtomicBool,
}

impl Balancer {
    /// It closes a connection whose client has sent nothing for `idle_limit`.
    pub fn start(idle_limit: Option<Duration>) -> Arc<Balancer> {
        let listener = TcpListener::bind("127.0.0.1:8443").expect("the balancer's port");
        let balancer = Arc::new(Balancer::default());
        let shared = balancer.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                client.set_read_timeout(idle_limit).expect("a timeout");
                shared.accept(client);
            }
        });
        balancer
    }

    fn accept(&self, mut client: TcpStream) {
        let server = TcpStream::connect("198.18.0.1:6443").ok();
        let Some(server) = server.filter(|_| !self.has_no_server.load(SeqCst)) else {
            let _hello = client.read(&mut [0; 4096]);
            self.turned_away.fetch_add(1, SeqCst);
            return;
        };
        let (is_frozen, is_closed) = Default::default();
        let connection = Arc::new(Connection { client, server, is_frozen, is_closed });
        self.connections.lock().expect("the connections").push(connection.clone());
        let other_way = connection.clone();
        std::thread::spawn(move || connection.forward(&connection.client, &connection.server));
        std::thread::spawn(move || other_way.forward(&other_way.server, &other_way.client));
    }

    fn open(&self) -> Vec<Arc<Connection>> {
        let connections = self.connections.lock().expect("the connections");
        connections.iter().filter(|it| !it.is_closed.load(SeqCst)).cloned().collect()
    }

    /// The clients' ports of the open connections, oldest first.
    pub fn clients(&self) -> Vec<u16> {
        self.open().iter().filter_map(|it| Some(it.client.peer_addr().ok()?.port())).collect()
    }

    /// Closes this many connections, oldest first.
    pub fn close(&self, count: usize) {
        self.open().iter().take(count).for_each(|connection| connection.close());
    }

    /// From now on the open connections acknowledge packets, and forward nothing.
    pub fn freeze(&self) {
        self.open().iter().for_each(|connection| connection.is_frozen.store(true, SeqCst));
    }

    /// While it has no server, it accepts connections and closes them.
    pub fn lose_server(&self, is_lost: bool) {
        self.has_no_server.store(is_lost, SeqCst);
    }

    pub fn turned_away(&self) -> usize {
        self.turned_away.load(SeqCst)
    }
}

impl Connection {
    fn forward(&self, mut from: &TcpStream, mut to: &TcpStream) {
        let mut buffer = [0; 16384];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            if !self.is_frozen.load(SeqCst) && to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        if !self.is_frozen.load(SeqCst) {
            self.close();
        }
    }

    fn close(&self) {
        self.is_closed.store(true, SeqCst);
        let _already_closed = [&self.client, &self.server].map(|it| it.shutdown(Shutdown::Both));
    }
}
