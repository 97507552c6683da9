//! What runs in each pod, and on each node: TCP and UDP servers that say who they are and whom
//! they see.

use std::net::{Ipv6Addr, SocketAddr};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::oneshot;

use crate::network::{HOSTS, Network};

/// A server on the second port adds `2` to its name.
const PORTS: [(u16, &str); 2] = [(8080, ""), (8081, "2")];

pub(crate) struct Servers {
    _stop_on_drop: oneshot::Sender<()>,
}

impl Servers {
    pub fn start(network: &Network) -> Servers {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_io().build().expect("a runtime");
        for host in HOSTS {
            let _in_runtime = runtime.enter();
            network.namespace(host).enter(|| {
                for (port, suffix) in PORTS {
                    let name = format!("{}{suffix}", host.name);
                    let listener = tokio::net::TcpSocket::new_v6().expect("a socket");
                    listener.bind((Ipv6Addr::UNSPECIFIED, port).into()).expect("a port");
                    runtime
                        .spawn(serve_tcp(listener.listen(1024).expect("a listener"), name.clone()));
                    for ipv6 in [false, true] {
                        let socket =
                            std::net::UdpSocket::bind((host.ip(ipv6), port)).expect("a port");
                        socket.set_nonblocking(true).expect("a socket");
                        runtime
                            .spawn(serve_udp(socket.try_into().expect("a socket"), name.clone()));
                    }
                }
            });
        }
        let (_stop_on_drop, stopped) = oneshot::channel();
        std::thread::spawn(move || runtime.block_on(stopped));
        Servers { _stop_on_drop }
    }
}

fn greeting(name: &str, peer: SocketAddr) -> String {
    format!("{name} {}\n", peer.ip().to_canonical())
}

/// Greets once, and again for each byte that arrives.
async fn serve_tcp(listener: tokio::net::TcpListener, name: String) {
    loop {
        let Ok((mut stream, peer)) = listener.accept().await else { continue };
        let greeting = greeting(&name, peer);
        tokio::spawn(async move {
            while stream.write_all(greeting.as_bytes()).await.is_ok()
                && stream.read_u8().await.is_ok()
            {}
        });
    }
}

async fn serve_udp(socket: tokio::net::UdpSocket, name: String) {
    loop {
        if let Ok((_, peer)) = socket.recv_from(&mut [0; 512]).await {
            let _client_left = socket.send_to(greeting(&name, peer).as_bytes(), peer).await;
        }
    }
}
