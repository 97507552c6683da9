//! The snapshot's file format.
//!
//! It is lines of JSON: a [`Header`], one [`Line`] for each thing that is known, and a checksum. Later
//! changes are appended in batches of lines, each with a checksum of its own. A checksum is the SHA-256
//! of all lines before it, except the checksums.
//!
//! Format 1 has only objects and no batches. Every later release must read both formats;
//! `tests/data/snapshot-v1` and `snapshot-v2` check that.

use std::io::{self, BufRead, Read, Write};
use std::sync::Arc;

use model::failover::Memo;
use model::objects::{Node, Object, Service, ServiceCidr, Slice};
use model::source::Versions;
use ring::digest;
use serde::{Deserialize, Serialize};

use super::{Header, Part, Snapshot};
use crate::api::stream::MAX_OBJECT_BYTES;

pub(super) const VERSION: u32 = 2;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Line {
    Node(Arc<Node>),
    Service(Arc<Service>),
    Slice(Arc<Slice>),
    ServiceCidr(Arc<ServiceCidr>),
    Failover(Memo),
    /// This earlier line no longer holds.
    Gone(Box<Line>),
    /// The new value of [`Header::current_at`].
    CurrentAt(u64),
    /// The new value of [`Header::versions`].
    Versions(Versions),
}

impl Line {
    /// A snapshot is sorted by this. A line replaces an earlier one that has the same key.
    fn key(&self) -> (u8, &str, Option<&Memo>) {
        match self {
            Line::Node(node) => (0, &node.name, None),
            Line::Service(service) => (1, &service.name, None),
            Line::Slice(slice) => (2, &slice.name, None),
            Line::ServiceCidr(range) => (3, &range.name, None),
            Line::Failover(memo) => (4, "", Some(memo)),
            Line::Gone(line) => line.key(),
            Line::CurrentAt(_) | Line::Versions(_) => (5, "", None),
        }
    }

    pub fn object(&self) -> Option<Object> {
        match self.clone() {
            Line::Node(node) => Some(Object::Node(node)),
            Line::Service(service) => Some(Object::Service(service)),
            Line::Slice(slice) => Some(Object::Slice(slice)),
            Line::ServiceCidr(range) => Some(Object::ServiceCidr(range)),
            _ => None,
        }
    }

    /// The line of `lines` that has the same key.
    pub fn find_in<'a>(&self, lines: &'a [Line]) -> Option<&'a Line> {
        lines.get(self.position_in(lines).ok()?)
    }

    fn position_in(&self, lines: &[Line]) -> Result<usize, usize> {
        lines.binary_search_by(|line| line.key().cmp(&self.key()))
    }
}

/// The lines to append to `old`, so that it reads as `new`.
pub(super) fn changes(old: &[Line], new: &[Line]) -> Vec<Line> {
    let gone = old.iter().filter(|line| line.find_in(new).is_none());
    let changed = new.iter().filter(|line| line.find_in(old) != Some(line));
    gone.map(|line| Line::Gone(line.clone().into())).chain(changed.cloned()).collect()
}

/// The checksum of a file so far.
#[derive(Clone)]
pub(super) struct Checksum(digest::Context);

impl Checksum {
    fn new() -> Checksum {
        Checksum(digest::Context::new(&digest::SHA256))
    }

    /// Writes a file's header, which its first batch must follow.
    pub fn after_header(header: &Header, out: &mut dyn Write) -> io::Result<Checksum> {
        let mut checksum = Checksum::new();
        checksum.write_line(serde_json::to_vec(header)?, out)?;
        Ok(checksum)
    }

    pub fn write_batch(&mut self, lines: &[Line], out: &mut dyn Write) -> io::Result<()> {
        for line in lines {
            self.write_line(serde_json::to_vec(line)?, out)?;
        }
        writeln!(out, "{}", self.line())?;
        out.flush()
    }

    fn write_line(&mut self, mut line: Vec<u8>, out: &mut dyn Write) -> io::Result<()> {
        line.push(b'\n');
        self.0.update(&line);
        out.write_all(&line)
    }

    fn line(&self) -> String {
        let digest = self.0.clone().finish();
        let hex: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{{\"sha256\":\"{hex}\"}}")
    }

    /// Returns `None` if the file ends before the batch's checksum does.
    fn read_batch(&mut self, input: &mut dyn BufRead, part: Part) -> io::Result<Option<Vec<Line>>> {
        let (mut lines, mut are_all_valid) = (Vec::new(), true);
        while let Some(text) = read_line(input)? {
            let trimmed = text.trim_ascii();
            if trimmed.starts_with(br#"{"sha256":"#) && trimmed.ends_with(b"}") {
                return match (are_all_valid, trimmed == self.line().as_bytes()) {
                    (true, true) => Ok(Some(lines)),
                    (false, _) => Err(damaged("a line is not a valid object")),
                    (_, false) => Err(damaged("wrong checksum")),
                };
            }
            self.0.update(&text);
            let starts: [&[u8]; 3] = [br#"{"node""#, br#"{"service""#, br#"{"slice""#];
            if part == Part::Memos && starts.iter().any(|start| text.starts_with(start)) {
                continue;
            }
            match serde_json::from_slice(&text) {
                Ok(line) => lines.push(line),
                Err(_) => are_all_valid = false,
            }
        }
        Ok(None)
    }
}

fn read_line(input: &mut dyn BufRead) -> io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    let length = input.take(MAX_OBJECT_BYTES as u64).read_until(b'\n', &mut line)?;
    Ok((length > 0).then_some(line))
}

fn damaged(how: &str) -> io::Error {
    io::Error::other(format!("damaged: {how}"))
}

impl Snapshot {
    pub(super) fn into_lines(self) -> (Header, Vec<Line>) {
        let objects = self.objects.into_iter().map(|object| match object {
            Object::Node(node) => Line::Node(node),
            Object::Service(service) => Line::Service(service),
            Object::Slice(slice) => Line::Slice(slice),
            Object::ServiceCidr(range) => Line::ServiceCidr(range),
        });
        (self.header, objects.chain(self.memos.into_iter().map(Line::Failover)).collect())
    }

    pub fn write(self, out: &mut dyn Write) -> io::Result<()> {
        let (header, lines) = self.into_lines();
        Checksum::after_header(&header, out)?.write_batch(&lines, out)
    }

    pub fn read(input: &mut dyn BufRead) -> io::Result<Snapshot> {
        Snapshot::read_part(input, Part::Whole)
    }

    /// An appended batch that is cut short is ignored, since a power cut leaves one. Any other damage
    /// is an error, since the batch that it hides may have withdrawn something.
    pub(super) fn read_part(input: &mut dyn BufRead, part: Part) -> io::Result<Snapshot> {
        let first = read_line(input)?.ok_or_else(|| damaged("it is cut short"))?;
        let mut header @ Header { format, .. } =
            serde_json::from_slice(&first).map_err(|_| damaged("its header is not valid"))?;
        if !(1..=VERSION).contains(&format) {
            let why =
                format!("this version of edge-kube-proxy cannot read snapshot format {format}");
            return Err(io::Error::other(why));
        }
        let mut checksum = Checksum::new();
        checksum.0.update(&first);
        let mut lines =
            checksum.read_batch(input, part)?.ok_or_else(|| damaged("it is cut short"))?;
        while let Some(batch) = checksum.read_batch(input, part)? {
            for line in batch {
                match (line.position_in(&lines), line) {
                    (_, Line::CurrentAt(time)) => header.current_at = time,
                    (_, Line::Versions(versions)) => header.versions = versions,
                    (Ok(at), Line::Gone(_)) => drop(lines.remove(at)),
                    (Err(_), Line::Gone(_)) => {}
                    (Ok(at), line) => lines[at] = line,
                    (Err(at), line) => lines.insert(at, line),
                }
            }
        }
        let objects = lines.iter().filter_map(Line::object).collect();
        let memo = |line| if let Line::Failover(memo) = line { Some(memo) } else { None };
        Ok(Snapshot { header, objects, memos: lines.into_iter().filter_map(memo).collect() })
    }
}
