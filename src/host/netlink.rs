//! A small netlink client. It sends one request at a time, and hands over each reply as it arrives.

use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use socket2::{Domain, Socket, Type};
use tokio::io::Interest;

use super::sys;

pub const DUMP: u16 = libc::NLM_F_DUMP as u16;
pub const NESTED: u16 = libc::NLA_F_NESTED as u16;
pub const HEADER_BYTES: usize = 16;
/// The kernel sizes a dump's datagrams to the reader's buffer, up to this.
pub const BUFFER_BYTES: usize = 32 * 1024;

const DUMP_ATTEMPTS: usize = 10;

pub struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
    sequence: u32,
    /// Whether the kernel has said that the objects changed during the last dump.
    was_interrupted: bool,
}

impl Netlink {
    pub fn routing() -> io::Result<Netlink> {
        Netlink::open(libc::NETLINK_ROUTE)
    }

    pub fn netfilter() -> io::Result<Netlink> {
        Netlink::open(libc::NETLINK_NETFILTER)
    }

    pub fn open(protocol: libc::c_int) -> io::Result<Netlink> {
        let socket = socket(protocol)?;
        socket.set_read_timeout(Some(Duration::from_secs(5)))?;
        Ok(Netlink { socket, buffer: vec![0; BUFFER_BYTES], sequence: 0, was_interrupted: false })
    }

    /// Sends a message and calls `each` with the payload of every reply.
    pub fn request(
        &mut self,
        kind: u16,
        flags: u16,
        payload: &[u8],
        each: &mut dyn FnMut(&[u8]),
    ) -> io::Result<()> {
        // A dump ends with NLMSG_DONE. Any other request asks for an acknowledgement, to mark its end.
        let acknowledge = if flags == DUMP { 0 } else { libc::NLM_F_ACK as u16 };
        (self.sequence, self.was_interrupted) = (self.sequence.wrapping_add(1), false);
        let (mut message, flags) = (Vec::new(), flags | acknowledge);
        push_message(&mut message, kind, flags, self.sequence, &|it| it.extend(payload));
        self.socket.write_all(&message)?;
        loop {
            let received = match self.socket.read(&mut self.buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                received => received?,
            };
            for message in messages(&self.buffer[..received]) {
                let message = message?;
                self.was_interrupted |= i32::from(message.flags) & libc::NLM_F_DUMP_INTR != 0;
                match message.outcome() {
                    _ if message.sequence != self.sequence => {}
                    Some(outcome) => return outcome,
                    None => each(message.payload),
                }
            }
        }
    }

    /// Dumps objects, and keeps what `parse` makes of them. A dump may lack some if the objects changed
    /// meanwhile, and is then repeated.
    pub fn collect<T>(
        &mut self,
        kind: u16,
        payload: &[u8],
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        for _ in 0..DUMP_ATTEMPTS {
            let mut objects = Vec::new();
            self.request(kind, DUMP, payload, &mut |reply| objects.extend(parse(reply)))?;
            if !self.was_interrupted {
                return Ok(objects);
            }
        }
        Err(io::Error::other("they keep changing while the kernel lists them"))
    }

    /// Sends a message whose replies hold nothing of interest.
    pub fn send(&mut self, kind: u16, flags: u16, payload: &[u8]) -> io::Result<()> {
        self.request(kind, flags, payload, &mut |_| {})
    }

    /// Sends several messages at once, and calls `each` with the sequence number and outcome of
    /// those that the kernel answers. The kernel queues all answers before the send returns.
    pub fn exchange(
        &mut self,
        datagram: &[u8],
        each: &mut dyn FnMut(u32, io::Result<()>),
    ) -> io::Result<()> {
        self.socket.write_all(datagram)?;
        loop {
            let received = match recv(&self.socket, &mut self.buffer[..], RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => return Ok(()),
                // There were more errors than the queue holds. The first ones can still be read.
                Err(Errno::NOBUFS) => continue,
                received => received?.0,
            };
            for message in messages(&self.buffer[..received]) {
                let message = message?;
                each(message.sequence, message.outcome().unwrap_or(Ok(())));
            }
        }
    }

    /// Tries to enlarge the send buffer for a datagram of `bytes`, and returns the size that fits.
    pub fn grow_send_buffer(&self, bytes: usize) -> io::Result<usize> {
        /// The kernel keeps this much of the buffer for itself.
        const OVERHEAD: usize = 32;
        if self.socket.send_buffer_size()? < bytes + OVERHEAD {
            sys::enlarge_send_buffer(&self.socket, i32::try_from(bytes).unwrap_or(i32::MAX))?;
        }
        Ok(self.socket.send_buffer_size()?.saturating_sub(OVERHEAD))
    }

    /// Binds the socket and returns its port ID, which the netlink events of our own changes carry.
    /// It also tells the kernel not to copy a failed request into its error reply.
    pub fn bind(&self) -> io::Result<u32> {
        sys::set_option(&self.socket, libc::SOL_NETLINK, libc::NETLINK_CAP_ACK, 1)?;
        sys::bind_netlink(&self.socket, 0)
    }
}

pub struct Message<'a> {
    pub kind: u16,
    flags: u16,
    sequence: u32,
    pub payload: &'a [u8],
}

impl Message<'_> {
    /// The request's result if this message ends its answer, and `None` for any other message.
    pub fn outcome(&self) -> Option<io::Result<()>> {
        let is_last = matches!(i32::from(self.kind), libc::NLMSG_ERROR | libc::NLMSG_DONE);
        is_last.then(|| match u32_at(self.payload, 0).unwrap_or(0) as i32 {
            code @ ..0 => Err(io::Error::from_raw_os_error(code.wrapping_neg())),
            _ => Ok(()),
        })
    }
}

/// The messages of one datagram. A truncated message yields an error, and ends the iteration.
pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = io::Result<Message<'_>>> {
    std::iter::from_fn(move || {
        let whole = std::mem::take(&mut datagram);
        let length = u32_at(whole, 0)? as usize;
        let Some(payload) = whole.get(HEADER_BYTES..length) else {
            return Some(Err(io::ErrorKind::InvalidData.into()));
        };
        datagram = whole.get(length.next_multiple_of(4)..).unwrap_or_default();
        let (kind, flags, sequence) = (u16_at(whole, 4)?, u16_at(whole, 6)?, u32_at(whole, 8)?);
        Some(Ok(Message { kind, flags, sequence, payload }))
    })
}

/// Whether an error means that the kernel lacks the subsystem that was asked.
pub fn means_absent(error: &io::Error) -> bool {
    let codes = [libc::EINVAL, libc::EPROTONOSUPPORT, libc::EOPNOTSUPP, libc::ENOENT];
    error.raw_os_error().is_some_and(|code| codes.contains(&code))
}

pub fn socket(protocol: libc::c_int) -> io::Result<Socket> {
    Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, Some(protocol.into()))
}

/// Waits until there is something to read. The socket is registered only meanwhile, or else each
/// further message would wake the thread.
pub async fn readable(socket: &Socket) -> io::Result<()> {
    // tokio has no type for netlink, and any datagram socket will do for waiting.
    let socket = tokio::net::UdpSocket::from_std(socket.try_clone()?.into())?;
    socket.ready(Interest::READABLE | Interest::ERROR).await.map(drop)
}

pub fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    bytes.get(at..)?.first_chunk().copied().map(u16::from_ne_bytes)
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

    /// The type and value of each attribute.
    pub fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        self.with_flags().map(|(kind, value)| (kind & libc::NLA_TYPE_MASK as u16, value))
    }

    fn with_flags(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let (length, kind) = (usize::from(u16_at(rest, 0)?), u16_at(rest, 2)?);
            let value = rest.get(4..length)?;
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            Some((kind, value))
        })
    }

    /// Whether `others` has each of these attributes with the same value. Nested attributes are
    /// compared in the same way.
    pub fn are_among(self, others: Attributes) -> bool {
        self.with_flags().all(|(kind, value)| match others.get(kind & !NESTED) {
            Some(other) if kind & NESTED != 0 => Attributes(value).are_among(Attributes(other)),
            other => other == Some(value),
        })
    }

    pub fn get(self, wanted: u16) -> Option<&'a [u8]> {
        self.iter().find_map(|(kind, value)| (kind == wanted).then_some(value))
    }

    /// Reads a 32-bit attribute as big-endian, as netfilter writes them.
    pub fn number(self, wanted: u16) -> Option<u32> {
        self.get(wanted)?.first_chunk().copied().map(u32::from_be_bytes)
    }

    pub fn number64(self, wanted: u16) -> Option<u64> {
        self.get(wanted)?.first_chunk().copied().map(u64::from_be_bytes)
    }

    /// The items of a nested list. An absent list has none.
    pub fn list(self, wanted: u16) -> impl Iterator<Item = Attributes<'a>> {
        Attributes(self.get(wanted).unwrap_or_default()).iter().map(|(_, item)| Attributes(item))
    }

    pub fn nested(self, wanted: u16) -> Option<Attributes<'a>> {
        self.get(wanted).map(Attributes)
    }

    pub fn ip(self, wanted: u16) -> Option<IpAddr> {
        ip_from(self.get(wanted)?)
    }

    pub fn text(self, wanted: u16) -> Option<&'a str> {
        std::ffi::CStr::from_bytes_until_nul(self.get(wanted)?).ok()?.to_str().ok()
    }
}

/// Appends a part of a message.
pub type Fill<'a> = &'a dyn Fn(&mut Vec<u8>);

/// Appends a request, whose payload `fill` writes.
pub fn push_message(datagram: &mut Vec<u8>, kind: u16, flags: u16, sequence: u32, fill: Fill) {
    let (start, flags) = (datagram.len(), flags | libc::NLM_F_REQUEST as u16);
    for part in
        [&[0; 4][..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &sequence.to_ne_bytes(), &[0; 4]]
    {
        datagram.extend_from_slice(part);
    }
    fill(datagram);
    let length = (datagram.len() - start) as u32;
    datagram[start..start + 4].copy_from_slice(&length.to_ne_bytes());
}

pub fn ask_for_acknowledgement(message: &mut [u8]) {
    let flags = u16::from_ne_bytes([message[6], message[7]]) | libc::NLM_F_ACK as u16;
    message[6..8].copy_from_slice(&flags.to_ne_bytes());
}

/// Appends an attribute, whose value `fill` writes.
pub fn push_filled(message: &mut Vec<u8>, kind: u16, fill: Fill) {
    let (start, [first, second]) = (message.len(), kind.to_ne_bytes());
    message.extend_from_slice(&[0, 0, first, second]);
    fill(message);
    [message[start], message[start + 1]] = ((message.len() - start) as u16).to_ne_bytes();
    pad(message);
}

/// Pads the message to a multiple of four bytes.
pub fn pad(message: &mut Vec<u8>) {
    message.resize(message.len().next_multiple_of(4), 0);
}

pub fn push_nested(message: &mut Vec<u8>, kind: u16, fill: Fill) {
    push_filled(message, kind | NESTED, fill);
}

pub fn push_number(message: &mut Vec<u8>, kind: u16, number: u32) {
    push_attribute(message, kind, &number.to_be_bytes());
}

pub fn push_attribute(message: &mut Vec<u8>, kind: u16, value: &[u8]) {
    push_filled(message, kind, &|message| message.extend_from_slice(value));
}

pub fn push_text(message: &mut Vec<u8>, kind: u16, text: &str) {
    push_filled(message, kind, &|message| {
        message.extend_from_slice(text.as_bytes());
        message.push(0);
    });
}

pub fn push_ip(message: &mut Vec<u8>, kind: u16, ip: IpAddr) {
    push_attribute(message, kind, &octets(ip));
}

pub fn ip_from(bytes: &[u8]) -> Option<IpAddr> {
    (<[u8; 4]>::try_from(bytes).map(IpAddr::from))
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

pub fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

pub fn family_code(family: model::net::Family) -> u8 {
    family.pick(libc::AF_INET, libc::AF_INET6) as u8
}
