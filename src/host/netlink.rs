//! Just enough netlink: one request at a time, with replies handed over as they stream in.

use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

pub const DUMP: u16 = libc::NLM_F_DUMP as u16;
pub const NESTED: u16 = libc::NLA_F_NESTED as u16;
const HEADER_BYTES: usize = 16;
/// The kernel sizes a dump's datagrams to the reader's buffer, up to this.
pub const BUFFER_BYTES: usize = 32 * 1024;

pub struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
    sequence: u32,
}

impl Netlink {
    pub fn routing() -> io::Result<Netlink> {
        Netlink::open(libc::NETLINK_ROUTE)
    }

    pub fn netfilter() -> io::Result<Netlink> {
        Netlink::open(libc::NETLINK_NETFILTER)
    }

    fn open(protocol: libc::c_int) -> io::Result<Netlink> {
        let socket = socket(protocol)?;
        socket.set_read_timeout(Some(Duration::from_secs(5)))?;
        Ok(Netlink { socket, buffer: vec![0; BUFFER_BYTES], sequence: 0 })
    }

    /// Sends a message and calls `each` with the payload of every reply.
    pub fn request(
        &mut self,
        kind: u16,
        flags: u16,
        payload: &[u8],
        each: &mut dyn FnMut(&[u8]),
    ) -> io::Result<()> {
        // A dump ends with DONE; anything else needs an acknowledgement to end on.
        let acknowledge = if flags == DUMP { 0 } else { libc::NLM_F_ACK as u16 };
        self.sequence = self.sequence.wrapping_add(1);
        self.socket.write_all(&self.frame(kind, flags | acknowledge, payload))?;
        self.read_replies(each)
    }

    /// Sends one change to nf_tables, which takes changes only between the marks of a batch.
    pub fn change_nftables(&mut self, kind: u16, flags: u16, payload: &[u8]) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let subsystem = [0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8];
        let batch = [
            self.frame(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, &subsystem),
            self.frame(kind, flags | libc::NLM_F_ACK as u16, payload),
            self.frame(libc::NFNL_MSG_BATCH_END as u16, 0, &subsystem),
        ];
        self.socket.write_all(&batch.concat())?;
        self.read_replies(&mut |_| {})
    }

    fn frame(&self, kind: u16, flags: u16, payload: &[u8]) -> Vec<u8> {
        let parts = [
            &((HEADER_BYTES + payload.len()) as u32).to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &(flags | libc::NLM_F_REQUEST as u16).to_ne_bytes(),
            &self.sequence.to_ne_bytes(),
            &[0; 4],
            payload,
        ];
        parts.concat()
    }

    fn read_replies(&mut self, each: &mut dyn FnMut(&[u8])) -> io::Result<()> {
        loop {
            let received = match self.socket.read(&mut self.buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                received => received?,
            };
            for message in messages(&self.buffer[..received]) {
                let Message { kind, sequence, payload } = message?;
                match i32::from(kind) {
                    _ if sequence != self.sequence => {}
                    libc::NLMSG_ERROR | libc::NLMSG_DONE => {
                        return match u32_at(payload, 0).unwrap_or(0) as i32 {
                            code @ ..0 => Err(io::Error::from_raw_os_error(code.wrapping_neg())),
                            _ => Ok(()),
                        };
                    }
                    _ => each(payload),
                }
            }
        }
    }
}

pub struct Message<'a> {
    pub kind: u16,
    sequence: u32,
    pub payload: &'a [u8],
}

/// The messages of one datagram. One that is cut short is an error, and the last.
pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = io::Result<Message<'_>>> {
    std::iter::from_fn(move || {
        let whole = std::mem::take(&mut datagram);
        let length = u32_at(whole, 0)? as usize;
        let Some(payload) = whole.get(HEADER_BYTES..length) else {
            return Some(Err(io::ErrorKind::InvalidData.into()));
        };
        datagram = whole.get(length.next_multiple_of(4)..).unwrap_or_default();
        let (kind, sequence) = (u16::from_ne_bytes([whole[4], whole[5]]), u32_at(whole, 8)?);
        Some(Ok(Message { kind, sequence, payload }))
    })
}

/// Whether an error means that the kernel lacks the subsystem that was asked, and no more.
pub fn means_absent(error: &io::Error) -> bool {
    let codes = [libc::EINVAL, libc::EPROTONOSUPPORT, libc::EOPNOTSUPP, libc::ENOENT];
    error.raw_os_error().is_some_and(|code| codes.contains(&code))
}

pub fn socket(protocol: libc::c_int) -> io::Result<Socket> {
    Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, Some(protocol.into()))
}

pub fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

/// The attributes that follow a fixed header of `skip` bytes.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    pub fn after(skip: usize, payload: &'a [u8]) -> Self {
        Attributes(payload.get(skip..).unwrap_or_default())
    }

    /// The type and value of each.
    pub fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let [a, b, c, d] = *rest.first_chunk()?;
            let length = usize::from(u16::from_ne_bytes([a, b]));
            let value = rest.get(4..length)?;
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            Some((u16::from_ne_bytes([c, d]) & libc::NLA_TYPE_MASK as u16, value))
        })
    }

    pub fn get(self, wanted: u16) -> Option<&'a [u8]> {
        self.iter().find_map(|(kind, value)| (kind == wanted).then_some(value))
    }

    /// Netfilter's numbers are big-endian.
    pub fn number(self, wanted: u16) -> Option<u32> {
        self.get(wanted)?.first_chunk().copied().map(u32::from_be_bytes)
    }

    pub fn nested(self, wanted: u16) -> Option<Attributes<'a>> {
        self.get(wanted).map(Attributes)
    }

    pub fn ip(self, wanted: u16) -> Option<IpAddr> {
        let bytes = self.get(wanted)?;
        (<[u8; 4]>::try_from(bytes).map(IpAddr::from))
            .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
            .ok()
    }

    pub fn text(self, wanted: u16) -> Option<&'a str> {
        std::ffi::CStr::from_bytes_until_nul(self.get(wanted)?).ok()?.to_str().ok()
    }
}

pub fn push_attribute(message: &mut Vec<u8>, kind: u16, value: &[u8]) {
    message.extend((4 + value.len() as u16).to_ne_bytes());
    message.extend(kind.to_ne_bytes());
    message.extend(value);
    message.resize(message.len().next_multiple_of(4), 0);
}

pub fn push_text(message: &mut Vec<u8>, kind: u16, text: &str) {
    push_attribute(message, kind, &[text.as_bytes(), &[0]].concat());
}

pub fn push_ip(message: &mut Vec<u8>, kind: u16, ip: IpAddr) {
    match ip {
        IpAddr::V4(ip) => push_attribute(message, kind, &ip.octets()),
        IpAddr::V6(ip) => push_attribute(message, kind, &ip.octets()),
    }
}

pub fn family_code(family: crate::net::Family) -> u8 {
    family.pick(libc::AF_INET, libc::AF_INET6) as u8
}
