//! The system calls that the standard library lacks. This is the crate's only `unsafe` code.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;

use model::net::Family;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::process::{Pid, Resource, Signal, getrlimit, kill_process_group, setrlimit};
use rustix::rand::{GetRandomFlags, getrandom};
use socket2::Socket;

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Asks about a legacy table: the kernel reads the question from `buffer`, and answers in it.
pub fn ask_legacy(family: Family, question: i32, buffer: &mut [u8]) -> io::Result<()> {
    let (socket, level) = legacy_socket(family)?;
    let (answer, mut length) = (buffer.as_mut_ptr(), buffer.len() as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes to `buffer`.
    check(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, question, answer.cast(), &mut length)
    })
}

/// Replaces a legacy table that has `old_count` entries, and returns the counters of those.
/// `head` is `struct ipt_replace` as far as `num_counters`.
pub fn replace_legacy(
    family: Family,
    head: &[u8],
    old_count: u32,
    entries: &[u8],
) -> io::Result<Vec<[u8; 16]>> {
    const SET_REPLACE: i32 = 64;
    const HEAD_BYTES: usize = 84;
    let head: &[u8; HEAD_BYTES] = head.try_into().map_err(io::Error::other)?;
    let mut counters = vec![[0; 16]; old_count as usize];
    let pointer = counters.as_mut_ptr().expose_provenance().to_ne_bytes();
    let mut request = [&head[..], &old_count.to_ne_bytes(), &pointer].concat();
    // On 32-bit ARM the pointer has four bytes, and padding follows it.
    request.resize(request.len().next_multiple_of(8), 0);
    request.extend(entries);
    // SAFETY: the only pointer in the request is to `counters`, where the kernel writes
    // `old_count` elements. It fails if the table has any other number of entries.
    unsafe { set_legacy(family, SET_REPLACE, &request) }.map(|()| counters)
}

/// `request` is a `struct xt_counters_info`.
pub fn add_legacy_counters(family: Family, request: &[u8]) -> io::Result<()> {
    const SET_ADD_COUNTERS: i32 = 65;
    // SAFETY: this request holds no pointer.
    unsafe { set_legacy(family, SET_ADD_COUNTERS, request) }
}

/// # Safety
/// The kernel must be free to write through any pointer that `option` expects in `request`.
unsafe fn set_legacy(family: Family, option: i32, request: &[u8]) -> io::Result<()> {
    let (socket, level) = legacy_socket(family)?;
    let (from, length) = (request.as_ptr().cast(), request.len() as libc::socklen_t);
    // SAFETY: the pointer and length describe `request`, which outlives the call.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, from, length) })
}

/// A socket, and the level at which it takes the options of the legacy tables.
fn legacy_socket(family: Family) -> io::Result<(Socket, i32)> {
    let domain = family.pick(socket2::Domain::IPV4, socket2::Domain::IPV6);
    let level = family.pick(libc::IPPROTO_IP, libc::IPPROTO_IPV6);
    Ok((Socket::new(domain, socket2::Type::DGRAM, None)?, level))
}

/// Binds a netlink socket to these multicast groups, and returns its port.
pub fn bind_netlink(socket: &Socket, groups: u32) -> io::Result<u32> {
    rustix::net::bind(socket, &SocketAddrNetlink::new(0, groups))?;
    Ok(SocketAddrNetlink::try_from(rustix::net::getsockname(socket)?)?.pid())
}

/// Exceeds the system's limit if we have the privilege for that.
pub fn enlarge_receive_buffer(socket: &Socket, bytes: i32) -> io::Result<()> {
    set_option(socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, bytes)
        .or_else(|_| set_option(socket, libc::SOL_SOCKET, libc::SO_RCVBUF, bytes))
}

pub fn enlarge_send_buffer(socket: &Socket, bytes: i32) -> io::Result<()> {
    set_option(socket, libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, bytes)
        .or_else(|_| set_option(socket, libc::SOL_SOCKET, libc::SO_SNDBUF, bytes))
}

pub(super) fn set_option(socket: &Socket, level: i32, name: i32, value: i32) -> io::Result<()> {
    let (descriptor, length) = (socket.as_raw_fd(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the pointer and length describe `value`, which outlives the call.
    check(unsafe { libc::setsockopt(descriptor, level, name, (&raw const value).cast(), length) })
}

/// Gives the child an empty network namespace of its own, or fails to start it.
pub fn isolate(command: &mut tokio::process::Command) {
    // SAFETY: the hook makes one system call and touches no memory or lock, so it is safe after fork.
    unsafe { command.pre_exec(|| check(libc::unshare(libc::CLONE_NEWNET))) };
}

/// Raises the limit on open files towards `wanted`, as far as we may, and returns it.
pub fn raise_descriptor_limit(wanted: u64) -> usize {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.current.map(|now| now.max(wanted.min(limit.maximum.unwrap_or(wanted))));
    let _read_back_below = setrlimit(Resource::Nofile, limit);
    getrlimit(Resource::Nofile).current.and_then(|it| it.try_into().ok()).unwrap_or(usize::MAX)
}

/// Kills a child that leads its own process group, and whatever a wrapper script started.
pub fn kill_group(leader: u32) {
    let _has_ended = Pid::from_raw(leader as i32).map(|it| kill_process_group(it, Signal::KILL));
}

/// Returns false early in a boot, when TLS would block until the kernel has gathered entropy.
pub fn has_randomness() -> bool {
    getrandom(&mut [0; 1], GetRandomFlags::NONBLOCK) != Err(rustix::io::Errno::AGAIN)
}
