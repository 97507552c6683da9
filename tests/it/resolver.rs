//! A DNS server that mishandles one family's query. Only the static binary's C library minds that.

use std::net::{IpAddr, UdpSocket};

use lab::*;

const TYPE_A: u8 = 1;
const TYPE_AAAA: u8 = 28;

/// Answers a query of the address's type with that address. The other type gets the error that the
/// name's first label asks for.
fn serve_dns(socket: &UdpSocket, address: IpAddr) {
    let (record_type, data) = match address {
        IpAddr::V4(ip) => (TYPE_A, ip.octets().to_vec()),
        IpAddr::V6(ip) => (TYPE_AAAA, ip.octets().to_vec()),
    };
    let mut query = [0; 512];
    while let Ok((1.., client)) = socket.recv_from(&mut query) {
        let name_end = 12 + query[12..].iter().position(|byte| *byte == 0).unwrap();
        let code = match &query[13..13 + usize::from(query[12])] {
            _ if query[name_end + 2] == record_type => 0,
            b"servfail" => 2,
            b"nxdomain" => 3,
            b"refused" => 5,
            _ => continue,
        };
        let header = [0x81, 0x80 | code, 0, 1, 0, u8::from(code == 0), 0, 0, 0, 0];
        let mut reply = [&query[..2], &header, &query[12..name_end + 5]].concat();
        if code == 0 {
            reply.extend([0xc0, 12, 0, record_type, 0, 1, 0, 0, 0, 0, 0, data.len() as u8]);
            reply.extend(&data);
        }
        socket.send_to(&reply, client).unwrap();
    }
}

#[test]
fn a_bad_answer_for_one_family_does_not_hide_the_other() {
    let lab = Lab::new(crate::BINARY, Backend::Nft);
    lab.api().sh("ip addr add fd00:18::1/64 dev api0 nodad");
    sh("ip addr add fd00:18::2/64 dev api0 nodad");
    replace_file("/run/lab/resolv.conf", "nameserver 127.0.0.1\noptions timeout:1\n");
    sh("mount --bind /run/lab/resolv.conf /etc/resolv.conf");
    let cluster = format!("{}, tls-server-name: kubernetes", api_server::CLUSTER);
    replace_file(
        KUBECONFIG,
        pki::kubeconfig(&cluster, &format!("token: {}", api_server::PROXY_TOKEN)),
    );
    for address in ["198.18.0.1", "fd00:18::1"] {
        let socket = UdpSocket::bind("127.0.0.1:53").unwrap();
        let server = std::thread::spawn(move || serve_dns(&socket, address.parse().unwrap()));
        for fault in ["nxdomain", "servfail", "refused", "silent"] {
            let master = format!("--master=https://{fault}.lab.test:6443");
            // On a busy machine, a good answer may miss the resolver's timeout too.
            eventually(&format!("{address} despite {fault}"), || {
                lab.command(&["render", "--kubeconfig", KUBECONFIG, &master]).code == 0
            });
        }
        // An empty datagram ends the server.
        UdpSocket::bind("127.0.0.1:0").unwrap().send_to(&[], "127.0.0.1:53").unwrap();
        server.join().unwrap();
    }
}
