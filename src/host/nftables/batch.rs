//! A transaction: messages that the kernel carries out together, or not at all.

use std::io;

use super::*;
use crate::host::netlink::{self, Fill, Netlink};

/// The payload of the messages that begin and end a batch.
const SUBSYSTEM_HEADER: [u8; 4] = [0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8];
/// The sequence number of the messages that begin and end a batch.
const BATCH_SEQUENCE: u32 = u32::MAX;

pub struct Batch {
    bytes: Vec<u8>,
    /// Where the last message starts.
    last: usize,
    /// The sequence number for the messages that are added next. An error reports it in
    /// [`BatchError::label`].
    pub label: u32,
}

/// The first error that the kernel reports for a batch.
#[derive(Debug)]
pub struct BatchError {
    /// The label of the refused message, or `None` if the error is about the batch as a whole.
    pub label: Option<u32>,
    pub error: io::Error,
}

impl Default for Batch {
    fn default() -> Batch {
        let mut batch = Batch { bytes: Vec::new(), last: 0, label: 0 };
        batch.mark(libc::NFNL_MSG_BATCH_BEGIN);
        batch
    }
}

impl Batch {
    fn mark(&mut self, kind: i32) {
        let fill = |message: &mut Vec<u8>| message.extend(SUBSYSTEM_HEADER);
        netlink::push_message(&mut self.bytes, kind as u16, 0, BATCH_SEQUENCE, &fill);
    }

    /// `fill` adds the attributes that follow the table's name.
    pub fn add(&mut self, kind: u16, table: Table, fill: Fill) {
        let flags = match kind {
            DELETE_TABLE | DELETE_CHAIN | DELETE_RULE | DELETE_SET | DELETE_ELEMENT => 0,
            NEW_RULE => libc::NLM_F_CREATE | libc::NLM_F_APPEND,
            _ => libc::NLM_F_CREATE,
        };
        self.add_with(kind, flags, table, fill);
    }

    /// The same with other `NLM_F_` flags than the usual ones.
    pub fn add_with(&mut self, kind: u16, flags: i32, table: Table, fill: Fill) {
        self.last = self.bytes.len();
        netlink::push_message(&mut self.bytes, kind, flags as u16, self.label, &|message| {
            message.extend([table.code, 0, 0, 0]);
            netlink::push_text(message, TABLE, table.name);
            fill(message);
        });
    }

    /// The batch's size so far, without the message that ends it.
    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Commits the batch, for a caller that need not know which message the kernel refuses.
    pub fn commit(self, netlink: &mut Netlink) -> io::Result<()> {
        self.send(netlink, true)?.map_err(|refusal| refusal.error)
    }

    /// Unless the batch `ends`, it is a dry run: the kernel checks it, and then aborts it. The inner
    /// error is the kernel's refusal. After the outer one it is not known what the kernel has done.
    pub fn send(mut self, netlink: &mut Netlink, ends: bool) -> io::Result<Result<(), BatchError>> {
        if self.last == 0 {
            return Ok(Ok(()));
        }
        // The kernel reports errors without being asked, so only the last message needs an
        // acknowledgement.
        netlink::ask_for_acknowledgement(&mut self.bytes[self.last..]);
        if ends {
            self.mark(libc::NFNL_MSG_BATCH_END);
        }
        let mut verdict = None;
        netlink.exchange(&self.bytes, &mut |label, outcome| {
            if !matches!(verdict, Some(Err(_))) {
                let label = (label != BATCH_SEQUENCE).then_some(label);
                verdict = Some(outcome.map_err(|error| BatchError { label, error }));
            }
        })?;
        verdict.ok_or_else(|| io::Error::other("the kernel did not answer a transaction"))
    }
}
