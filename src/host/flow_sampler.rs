//! Samples the translated flows that conntrack announces, and looks whether each gets an answer.
//!
//! Only NEW events are subscribed to, since all events together are six for each connection. The entry
//! is read back a moment later.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use model::failover::{LOOKS, Sighting};
use model::net::Protocol;
use socket2::{SockFilter, Socket};

use super::conntrack::{self, HEADER, STATUS};
use super::netlink::{self, Attributes, Netlink};
use super::sys;

/// Events are read in batches, since a wake-up for each would cost more than all the rest.
const TICK: Duration = Duration::from_millis(40);
/// The kernel doubles this. It holds the events of one tick at 10,000 connections a second.
const BUFFER_BYTES: i32 = 256 * 1024;
/// The limits for one tick. Further clients of an endpoint are counted apart, so that a flood to a few
/// endpoints leaves room for a rare flow to another.
const MAX_EVENTS: usize = 512;
const MAX_ENDPOINTS: usize = 32;
const MAX_FURTHER_CLIENTS: usize = 16;
const MAX_CLIENTS_PER_ENDPOINT: usize = 4;

pub struct Sampler {
    events: Socket,
    conntrack: Netlink,
    samples: Vec<Sample>,
    /// No flow whose event is still unread began before this.
    drained_at: Instant,
}

struct Sample {
    endpoint: SocketAddr,
    client: IpAddr,
    protocol: Protocol,
    /// The flow began between these two times.
    began: Instant,
    seen: Instant,
    /// An index into [`LOOKS`].
    look: usize,
    /// The request that names its entry.
    key: Vec<u8>,
}

impl Sampler {
    pub fn open() -> io::Result<Sampler> {
        let events = netlink::socket(libc::NETLINK_NETFILTER)?;
        keep_translated_flows(&events)?;
        sys::enlarge_receive_buffer(&events, BUFFER_BYTES)?;
        sys::bind_netlink(&events, 1 << (libc::NFNLGRP_CONNTRACK_NEW - 1))?;
        events.set_nonblocking(true)?;
        Ok(Sampler {
            events,
            conntrack: Netlink::netfilter()?,
            samples: Vec::new(),
            drained_at: Instant::now(),
        })
    }

    /// Waits for one tick, or without any flow for as long as it takes.
    pub async fn next(&mut self) -> io::Result<Vec<Sighting>> {
        if self.samples.is_empty() {
            netlink::readable(&self.events).await?;
            self.drained_at += self.drained_at.elapsed().saturating_sub(TICK * 2);
        }
        self.read_events();
        tokio::time::sleep(TICK).await;
        Ok(self.look())
    }

    fn read_events(&mut self) {
        let (times, buffer) = ((self.drained_at, Instant::now()), &mut [0; 2048]);
        let (mut taken, mut endpoints) = (Vec::<Sample>::new(), 0);
        for _ in 0..MAX_EVENTS {
            let length = match self.events.read(buffer) {
                Ok(length) if endpoints < MAX_ENDPOINTS => length,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.drained_at = times.1;
                    break;
                }
                // That events were lost says nothing about any endpoint.
                _ => continue,
            };
            let message = netlink::messages(&buffer[..length]).next().and_then(Result::ok);
            let Some(new) = message.and_then(|it| sample(it.payload, times)) else { continue };
            let is_alike = |it: &Sample| it.endpoint == new.endpoint && it.protocol == new.protocol;
            let mut alike = (0..taken.len()).filter(|at| is_alike(&taken[*at]));
            let (count, same_client) =
                (alike.clone().count(), alike.clone().find(|at| taken[*at].client == new.client));
            let is_full =
                count >= MAX_CLIENTS_PER_ENDPOINT || taken.len() - endpoints >= MAX_FURTHER_CLIENTS;
            // An earlier flow makes way, since the latest is the one that shows a death.
            if let Some(at) = same_client.or(alike.next().filter(|_| is_full)) {
                taken.remove(at);
            }
            endpoints += usize::from(count == 0);
            taken.push(new);
        }
        self.samples.append(&mut taken);
    }

    fn look(&mut self) -> Vec<Sighting> {
        let (now, mut sightings) = (Instant::now(), Vec::new());
        self.samples.retain_mut(|sample| {
            let Sample { endpoint, protocol, began, seen, .. } = *sample;
            if now < seen + LOOKS[sample.look] {
                return true;
            }
            // A reset deletes the entry of an unanswered flow.
            let Ok(flow) = conntrack::read_flow(&mut self.conntrack, protocol, &sample.key) else {
                return false;
            };
            let flow = flow.filter(|flow| flow.leads_to == endpoint);
            let (is_tcp, is_answered) =
                (protocol == Protocol::Tcp, flow.is_some_and(|flow| flow.is_answered));
            sightings.push(Sighting { endpoint, is_tcp, began, age: now - seen, is_answered });
            sample.look += 1;
            flow.is_some() && !is_answered && sample.look < LOOKS.len()
        });
        sightings
    }
}

fn sample(payload: &[u8], (began, seen): (Instant, Instant)) -> Option<Sample> {
    let (family, entry) = (conntrack::family_of(payload)?, Attributes::after(HEADER, payload));
    let (protocol, endpoint) = conntrack::reply_source(family, entry)?;
    let (client, key) = (conntrack::client(family, entry)?, conntrack::key(family, entry)?);
    (protocol != Protocol::Sctp).then_some(Sample {
        endpoint,
        client,
        protocol,
        began,
        seen,
        look: 0,
        key,
    })
}

/// Has the kernel drop the events of flows whose destination was not translated.
fn keep_translated_flows(socket: &Socket) -> io::Result<()> {
    use libc::{BPF_ABS, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_LDX, BPF_RET};
    const IPS_DST_NAT: u32 = 1 << 5;
    const COPY_A_TO_X: u32 = libc::BPF_MISC;
    let step = |code: u32, if_so, if_not, value| SockFilter::new(code as u16, if_so, if_not, value);
    socket.attach_filter(&[
        // The kernel finds the attribute X among those that begin at offset A.
        step(BPF_LD | BPF_IMM, 0, 0, (netlink::HEADER_BYTES + HEADER) as u32),
        step(BPF_LDX | BPF_IMM, 0, 0, STATUS.into()),
        step(BPF_LD | BPF_ABS, 0, 0, (libc::SKF_AD_OFF + libc::SKF_AD_NLATTR) as u32),
        step(BPF_JMP | BPF_JEQ, 4, 0, 0),
        step(COPY_A_TO_X, 0, 0, 0),
        step(BPF_LD | BPF_IND, 0, 0, 4),
        step(BPF_JMP | BPF_JSET, 0, 1, IPS_DST_NAT),
        step(BPF_RET, 0, 0, u32::MAX),
        step(BPF_RET, 0, 0, 0),
    ])
}
