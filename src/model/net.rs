//! Address families, protocols, and addresses spelled as Kubernetes accepts them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::{Index, IndexMut};

use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

pub const IPV4_LOOPBACK: IpNet = IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8));

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Family {
    #[serde(rename = "IPv4")]
    V4,
    #[serde(rename = "IPv6")]
    V6,
}

impl Family {
    pub const BOTH: [Family; 2] = [Family::V4, Family::V6];

    pub fn of(address: IpAddr) -> Family {
        if address.is_ipv4() { Family::V4 } else { Family::V6 }
    }

    pub fn holds(self, address: IpAddr) -> bool {
        Family::of(address) == self
    }

    /// Those of `addresses` that are in this family.
    pub fn among(self, addresses: &[IpAddr]) -> impl Iterator<Item = IpAddr> {
        addresses.iter().copied().filter(move |address| self.holds(*address))
    }

    pub fn first(self, addresses: &[IpAddr]) -> Option<IpAddr> {
        self.among(addresses).next()
    }

    /// Those of `ranges` that are in this family.
    pub fn ranges(self, ranges: &[IpNet]) -> impl Iterator<Item = IpNet> {
        ranges.iter().copied().filter(move |range| self.holds(range.addr()))
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Family::V4 => v4,
            Family::V6 => v6,
        }
    }

    pub fn bits(self) -> u8 {
        self.pick(32, 128)
    }

    pub fn unspecified(self) -> IpAddr {
        self.address(0)
    }

    pub fn loopback(self) -> IpAddr {
        self.pick(Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into())
    }

    pub fn loopback_range(self) -> IpNet {
        self.pick(IPV4_LOOPBACK, self.loopback().into())
    }

    /// The netmask of a prefix of so many bits.
    pub fn mask(self, length: u8) -> IpAddr {
        self.address(u128::MAX.unbounded_shl(self.bits().saturating_sub(length).into()))
    }

    pub fn address(self, bits: u128) -> IpAddr {
        self.pick(Ipv4Addr::from_bits(bits as u32).into(), Ipv6Addr::from_bits(bits).into())
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.pick("IPv4", "IPv6"))
    }
}

/// One value for each family.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PerFamily<T>(pub [T; 2]);

impl<T> PerFamily<T> {
    pub fn new(make: impl FnMut(Family) -> T) -> Self {
        PerFamily(Family::BOTH.map(make))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Family, &T)> {
        Family::BOTH.into_iter().zip(&self.0)
    }
}

impl<T> Index<Family> for PerFamily<T> {
    type Output = T;
    fn index(&self, family: Family) -> &T {
        &self.0[family as usize]
    }
}

impl<T> IndexMut<Family> for PerFamily<T> {
    fn index_mut(&mut self, family: Family) -> &mut T {
        &mut self.0[family as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    pub const ALL: [Protocol; 3] = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];

    pub fn number(self) -> u8 {
        [6, 17, 132][self as usize]
    }

    pub fn name(self) -> &'static str {
        ["tcp", "udp", "sctp"][self as usize]
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

pub fn bits_of(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// Reads an address as Kubernetes does: any part may have leading zeros, which in IPv4 are decimal,
/// and an IPv4-mapped address is IPv4.
pub fn parse_ip(text: &str) -> Option<IpAddr> {
    parse_as_written(text.trim()).map(|address| address.to_canonical())
}

fn parse_as_written(text: &str) -> Option<IpAddr> {
    let mut plain = String::new();
    for part in text.split_inclusive([':', '.']) {
        let digits = part.trim_end_matches([':', '.']);
        let zeros = digits.len() - digits.trim_start_matches('0').len();
        plain += &part[zeros.min(digits.len().saturating_sub(1))..];
    }
    plain.parse().ok()
}

/// Reads `address/length` and clears the host bits. A range of IPv4-mapped addresses is IPv4.
pub fn parse_cidr(text: &str) -> Option<IpNet> {
    let (address, length) = text.trim().split_once('/')?;
    let range = IpNet::new(parse_as_written(address)?, parse_digits(length)?).ok()?.trunc();
    let address = range.addr().to_canonical();
    let host_bits = range.max_prefix_len() - range.prefix_len();
    IpNet::new(address, Family::of(address).bits().checked_sub(host_bits)?).ok()
}

fn parse_digits(text: &str) -> Option<u8> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}
