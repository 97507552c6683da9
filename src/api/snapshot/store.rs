//! Keeps the snapshot's file up to date, with as few bytes as it can: SD cards wear out.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;

use model::failover::Memo;

use super::format::{self, Checksum, Line};
use super::{Header, Part, Snapshot, path_in};

const NEED: &str = "it is needed only to serve Services after a boot without the API server";
/// The file is written anew once the appended changes are larger than the rest, and than this.
const LEAST_ROOM_FOR_CHANGES: u64 = 256 * 1024;
/// Without any change, the time is saved when it is this many seconds off.
const TIME_TOLERANCE: u64 = 3600;

#[derive(Debug, thiserror::Error)]
pub enum SaveError {
    #[error("cannot write the snapshot: {}: {cause}; {NEED}", path.display())]
    Disk { path: PathBuf, cause: io::Error },
    /// The kubeconfig could not be read, so the snapshot cannot record which cluster it belongs to.
    #[error("cannot write the snapshot: {0}; {NEED}")]
    NoCluster(#[from] model::source::Failure),
}

pub struct Store {
    dir: PathBuf,
    /// `None` until this process has written the file, and after a failure.
    written: Option<Written>,
}

/// What the file holds.
struct Written {
    header: Header,
    lines: Vec<Line>,
    checksum: Checksum,
    /// The file's length before anything was appended, and now.
    first_length: u64,
    length: u64,
}

impl Store {
    pub fn new(dir: PathBuf) -> Store {
        Store { dir, written: None }
    }

    /// The cluster that the file was last written for.
    pub fn cluster(&self) -> Option<&str> {
        self.written.as_ref().map(|written| written.header.cluster.as_str())
    }

    /// Returns how many bytes it wrote, which is 0 if nothing has changed. If `is_last`, the file is
    /// left without appended changes.
    pub fn save(&mut self, snapshot: Snapshot, is_last: bool) -> Result<u64, SaveError> {
        let (header, lines) = snapshot.into_lines();
        if let Some(mut written) = self.written.take().filter(|it| self.can_append(it, &header)) {
            let (mut changes, before) = (format::changes(&written.lines, &lines), written.length);
            if !changes.is_empty()
                || header.current_at.abs_diff(written.header.current_at) > TIME_TOLERANCE
            {
                changes.push(Line::CurrentAt(header.current_at));
                if header.versions != written.header.versions {
                    changes.push(Line::Versions(header.versions));
                }
                written.header = header.clone();
            }
            let must_rewrite = is_last && (before > written.first_length || !changes.is_empty());
            if !must_rewrite && self.append(&mut written, &changes).is_ok() {
                let bytes = written.length - before;
                self.written = Some(Written { lines, ..written });
                return Ok(bytes);
            }
        }
        match self.rewrite(&header, &lines) {
            Ok((checksum, length)) => {
                self.written =
                    Some(Written { header, lines, checksum, first_length: length, length });
                Ok(length)
            }
            Err(cause) => {
                if cause.kind() != io::ErrorKind::ReadOnlyFilesystem {
                    self.remove_if_withdrawn(&lines);
                }
                Err(SaveError::Disk { path: path_in(&self.dir), cause })
            }
        }
    }

    fn can_append(&self, written: &Written, header: &Header) -> bool {
        let room = written.first_length.max(LEAST_ROOM_FOR_CHANGES);
        written.header.cluster == header.cluster
            && written.length - written.first_length < room
            && fs::metadata(path_in(&self.dir)).is_ok_and(|file| file.len() == written.length)
    }

    fn append(&self, written: &mut Written, changes: &[Line]) -> io::Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let file = File::options().append(true).open(path_in(&self.dir))?;
        written.checksum.write_batch(changes, &mut BufWriter::new(&file))?;
        file.sync_data()?;
        written.length = file.metadata()?.len().max(written.length);
        Ok(())
    }

    /// Replaces the file in one step, so that a crash or a full disk leaves the old one whole.
    fn rewrite(&self, header: &Header, lines: &[Line]) -> io::Result<(Checksum, u64)> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
        let temporary = self.dir.join("snapshot.new");
        let _left_by_a_crash = fs::remove_file(&temporary);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&temporary)?;
        let replace = || {
            let out = &mut BufWriter::new(&file);
            let mut checksum = Checksum::after_header(header, out)?;
            checksum.write_batch(lines, out)?;
            file.sync_all()?;
            fs::rename(&temporary, path_in(&self.dir))?;
            File::open(&self.dir)?.sync_all()?;
            Ok((checksum, file.metadata()?.len()))
        };
        replace().inspect_err(|_| drop(fs::remove_file(&temporary)))
    }

    /// A file that cannot be brought up to date must go, if it would bring back what was withdrawn.
    fn remove_if_withdrawn(&self, now: &[Line]) {
        let path = path_in(&self.dir);
        let Ok(old) = Snapshot::open(&path, Part::Whole) else { return };
        let is_withdrawn = |line: &Line| match (line.object(), line.find_in(now)) {
            (Some(old), new) => old.is_withdrawn_by(new.and_then(Line::object).as_ref()),
            (None, new) => new.is_none() && matches!(line, Line::Failover(Memo::Held(_))),
        };
        if old.into_lines().1.iter().any(is_withdrawn) && fs::remove_file(&path).is_ok() {
            let _best_effort = File::open(&self.dir).and_then(|dir| dir.sync_all());
            log::warn!(
                "removed the snapshot {}, which could not be updated and would serve what the cluster has withdrawn",
                path.display()
            );
        }
    }
}
